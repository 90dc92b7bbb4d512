"""Applying the optimizer to the pieces of weights that this rank owns."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from polymp.arrays import nbytes, numel
from polymp.interfaces.types import Tensor
from polymp.registry import backend
from polymp.training.job import Weight
from polymp.training.optimizers import Optimizer

# One float32 sum over ten million squares is off by 1 to 2%.
_SUM_CHUNK = 2**16


@dataclass(frozen=True)
class Piece:
    """Flat views of a run of a weight's elements, and of their summed gradient."""

    weight: Weight
    values: Tensor
    gradient: Tensor


@dataclass
class _State:
    moments: list[Tensor]
    updates: int = 0


@dataclass
class Updater:
    optimizer: Optimizer
    _states: dict[str, _State] = field(default_factory=dict)

    def apply(self, pieces: Iterable[Piece], lr: float, gradient_factor: float) -> None:
        tensors = backend().tensors
        for piece in pieces:
            if piece.weight.name not in self._states:
                like = piece.values.shape, 0, "float32", tensors.device(piece.values)
                moments = [tensors.full(*like) for _ in self.optimizer.moments]
                self._states[piece.weight.name] = _State(moments)
            state = self._states[piece.weight.name]
            state.updates += 1
            if gradient_factor != 1:
                tensors.scale_(piece.gradient, gradient_factor)
            self.optimizer.update_(
                piece.values, piece.gradient, state.moments, state.updates, lr, piece.weight.decays
            )

    def bytes_held(self) -> int:
        return sum(nbytes(moment) for state in self._states.values() for moment in state.moments)


def squared_norm(flats: Iterable[Tensor], device: str) -> Tensor:
    """The sum of all squares, as a float64 tensor of shape `[1]`."""
    tensors, kernels = backend().tensors, backend().kernels
    sums = [tensors.full([1], 0, "float32", device)]
    for flat in flats:
        chunk = _SUM_CHUNK if device == "cpu" else numel(flat)
        for start in range(0, numel(flat), chunk):
            part = tensors.view(flat, start, [min(chunk, numel(flat) - start)])
            sums.append(kernels.reduce("sum", part * part, [0], True))
    return kernels.reduce("sum", tensors.cast(kernels.concat(sums, 0), "float64"), [0], True)
