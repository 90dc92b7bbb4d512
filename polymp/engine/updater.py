"""Applying the optimizer to the pieces of weights that this rank owns."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from polymp.distributed.mesh import Mesh
from polymp.distributed.messages import all_gather_json
from polymp.engine.job import MasterWeight
from polymp.errors import SetupError
from polymp.interfaces.kernels import OptimizerUpdate
from polymp.interfaces.types import Tensor
from polymp.native.arrays import nbytes, to_numpy
from polymp.optim.optimizers import Optimizer
from polymp.parallel.gradient_norm import squared_norm
from polymp.parallel.zero.stage import ParameterShard
from polymp.registry import backend
from polymp.support import listing


@dataclass
class State:
    moments: list[Tensor]
    updates: int = 0


class Updater:
    """`weights` describes each parameter, by its `id`."""

    def __init__(self, optimizer: Optimizer, weights: Mapping[int, MasterWeight]) -> None:
        self._optimizer, self._weights = optimizer, weights
        self.states: dict[str, State] = {}

    def apply(self, pieces: Iterable[ParameterShard], lr: float, gradient_factor: float) -> None:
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
                OptimizerUpdate(weights, gradients, own, step, lr, decay, gradient_factor)
            )

    def bytes_held(self) -> int:
        return sum(nbytes(moment) for state in self.states.values() for moment in state.moments)


def check_peers_agree(
    pieces: Iterable[ParameterShard], weights: Mapping[int, MasterWeight], mesh: Mesh
) -> None:
    """A weight that every tensor rank holds whole must get one gradient, or the copies drift."""
    if mesh.tp_size == 1:
        return
    own = {
        weight.name: to_numpy(squared_norm([piece.gradient])).item()
        for piece in pieces
        if (weight := weights[id(piece.parameter)]).split is None
    }
    first, *others = all_gather_json(own, mesh.tp_group)
    differing = [
        name
        for name, squares in first.items()
        if not all(math.isclose(squares, theirs.get(name, 0), rel_tol=1e-3) for theirs in others)
    ]
    anywhere = sorted(
        {name for names in all_gather_json(differing, mesh.world_group) for name in names}
    )
    if anywhere:
        raise SetupError(
            f"The tensor ranks computed different gradients for {listing.abridged(anywhere)}. "
            "Only parallel layers, and norms under sequence parallel, can take split activations."
        )
