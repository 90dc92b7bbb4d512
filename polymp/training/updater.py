"""Applying the optimizer to the pieces of weights that this rank owns."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from polymp import layers
from polymp.arrays import nbytes, to_numpy
from polymp.errors import SetupError
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Tensor
from polymp.parallel.gradient_norm import squared_norm
from polymp.parallel.messages import exchange
from polymp.registry import backend
from polymp.training.job import Weight
from polymp.training.optimizers import Optimizer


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


def check_peers_agree(pieces: Iterable[Piece], tp_group: Collectives) -> None:
    """A weight that every tensor rank holds whole must get one gradient, or the copies drift."""
    if tp_group.size == 1:
        return
    whole = (piece for piece in pieces if piece.weight.split is None)
    own = {piece.weight.name: to_numpy(squared_norm([piece.gradient])).item() for piece in whole}
    first, *others = exchange(own, tp_group)
    differing = [
        name
        for name, squares in first.items()
        if not all(math.isclose(squares, theirs.get(name, 0), rel_tol=1e-3) for theirs in others)
    ]
    if differing:
        raise SetupError(
            f"The tensor ranks computed different gradients for {layers.abridged(differing)}. "
            "Only parallel layers, and norms under sequence parallel, can take split activations."
        )
