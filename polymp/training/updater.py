"""Applying the optimizer to the pieces of weights that this rank owns."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from polymp import layers
from polymp.arrays import nbytes, to_numpy
from polymp.errors import SetupError
from polymp.interfaces.kernels import Update
from polymp.interfaces.types import Tensor
from polymp.parallel.gradient_norm import squared_norm
from polymp.parallel.mesh import Mesh
from polymp.parallel.messages import exchange
from polymp.parallel.zero.store import Piece
from polymp.registry import backend
from polymp.training.job import Weight
from polymp.training.optimizers import Optimizer


@dataclass
class State:
    moments: list[Tensor]
    updates: int = 0


class Updater:
    """`weights` describes each parameter, by its `id`."""

    def __init__(self, optimizer: Optimizer, weights: Mapping[int, Weight]) -> None:
        self._optimizer, self._weights = optimizer, weights
        self.states: dict[str, State] = {}

    def apply(self, pieces: Iterable[Piece], lr: float, gradient_factor: float) -> None:
        tensors = backend().tensors
        alike: dict[tuple[int, bool], list[tuple[Tensor, Tensor, list[Tensor]]]] = {}
        for piece in pieces:
            weight = self._weights[id(piece.parameter)]
            if weight.name not in self.states:
                like = piece.values.shape, 0, "float32", tensors.device(piece.values)
                moments = [tensors.full(*like) for _ in self._optimizer.moments]
                self.states[weight.name] = State(moments)
            state = self.states[weight.name]
            state.updates += 1
            held = piece.values, piece.gradient, state.moments
            alike.setdefault((state.updates, weight.decays), []).append(held)
        for (step, decays), rows in alike.items():
            weights, gradients, own = zip(*rows, strict=True)
            decay = self._optimizer.weight_decay if decays else 0.0
            self._optimizer._apply(
                Update(weights, gradients, own, step, lr, decay, gradient_factor)
            )

    def bytes_held(self) -> int:
        return sum(nbytes(moment) for state in self.states.values() for moment in state.moments)


def check_peers_agree(pieces: Iterable[Piece], weights: Mapping[int, Weight], mesh: Mesh) -> None:
    """A weight that every tensor rank holds whole must get one gradient, or the copies drift."""
    if mesh.tp_size == 1:
        return
    own = {
        weight.name: to_numpy(squared_norm([piece.gradient])).item()
        for piece in pieces
        if (weight := weights[id(piece.parameter)]).split is None
    }
    first, *others = exchange(own, mesh.tp_group)
    differing = [
        name
        for name, squares in first.items()
        if not all(math.isclose(squares, theirs.get(name, 0), rel_tol=1e-3) for theirs in others)
    ]
    anywhere = sorted({name for names in exchange(differing, mesh.world_group) for name in names})
    if anywhere:
        raise SetupError(
            f"The tensor ranks computed different gradients for {layers.abridged(anywhere)}. "
            "Only parallel layers, and norms under sequence parallel, can take split activations."
        )
