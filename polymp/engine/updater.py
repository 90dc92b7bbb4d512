"""Applying the optimizer to the shards of weights that this rank updates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from polymp.engine.job import Job
from polymp.interfaces.compiler import Compiler, DeviceSettings
from polymp.interfaces.kernels import OptimizerUpdate
from polymp.interfaces.types import Tensor
from polymp.native.arrays import nbytes
from polymp.parallel.gradient_norm import clipping_factor
from polymp.parallel.zero.stage import ParameterShard
from polymp.registry import backend


@dataclass
class OptimizerState:
    """The optimizer's state for this rank's shard of one weight."""

    moments: list[Tensor]
    updates: int = 0


class Updater:
    """The engine's part that keeps the optimizer's state. A weight gets it with its first use."""

    def __init__(self, job: Job, zero: object = None) -> None:
        self._job = job
        self._optimizer = job.optimizer
        self._weights = {id(weight.tensor): weight for weight in job.weights}
        self.states: dict[str, OptimizerState] = {}
        """By the weight's name."""

    def update(
        self, shards: list[ParameterShard], norm: float, loss_scale: float, counts_here: object
    ) -> None:
        lr = self._optimizer.lr * self._job.optimization.factor  # type: ignore[attr-defined,unused-ignore]
        factor = clipping_factor(norm, self._job.max_grad_norm) / loss_scale
        self.apply(reversed(shards), lr, factor)

    def current_states(self) -> dict[str, OptimizerState]:
        return self.states

    def apply(self, shards: Iterable[ParameterShard], lr: float, gradient_factor: float) -> None:
        """Update the shards, from their gradients times `gradient_factor`."""
        shards = list(shards)
        for update in self._grouped(shards, lr, gradient_factor):
            self._optimizer._apply(update)
        for shard in shards:
            self.state_of(shard).updates += 1

    def apply_on_device(
        self, shards: Iterable[ParameterShard], settings: DeviceSettings, compiler: Compiler
    ) -> None:
        """Like `apply`, for a step that is replayed. The caller counts the updates.

        `settings.step` is how many updates the weights have had beyond their present count.
        """
        for update in self._grouped(shards, lr=0.0, gradient_factor=1.0):
            counted = replace(settings, step=settings.step + update.step)
            self._optimizer._apply_on_device(update, counted, compiler)

    def state_of(self, shard: ParameterShard) -> OptimizerState:
        tensors, name = backend().tensors, self._weights[id(shard.parameter)].name
        if name not in self.states:
            zeros = shard.values.shape, 0, "float32", tensors.device(shard.values)
            moments = [tensors.full(*zeros) for _ in self._optimizer.moments]
            self.states[name] = OptimizerState(moments)
        return self.states[name]

    def bytes_held(self) -> int:
        return sum(nbytes(moment) for state in self.states.values() for moment in state.moments)

    def _grouped(
        self, shards: Iterable[ParameterShard], lr: float, gradient_factor: float
    ) -> Iterator[OptimizerUpdate]:
        """One update, and so one fused kernel, for all shards with the same count and decay."""
        groups: dict[tuple[int, bool], list[tuple[Tensor, Tensor, list[Tensor]]]] = {}
        for shard in shards:
            state, decays = self.state_of(shard), self._weights[id(shard.parameter)].decays
            row = shard.values, shard.gradient, state.moments
            groups.setdefault((state.updates + 1, decays), []).append(row)
        for (step, decays), rows in groups.items():
            weights, gradients, moments = zip(*rows, strict=True)
            decay = self._optimizer.weight_decay if decays else 0.0
            yield OptimizerUpdate(weights, gradients, moments, step, lr, decay, gradient_factor)
