"""Applying the optimizer to the shards of weights that this rank updates."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from polymp.engine import native_update
from polymp.engine.clipping import gradient_factors
from polymp.engine.job import Job
from polymp.interfaces.compiler import Compiler, DeviceSettings
from polymp.interfaces.kernels import OptimizerUpdate
from polymp.interfaces.types import Tensor
from polymp.native.arrays import nbytes, numel
from polymp.optim import quantized
from polymp.optim.adopted import AdoptedOptimizer
from polymp.optim.weight_groups import OptimizerState, WeightGroup
from polymp.parallel.zero.stage import ParameterShard, ZeroStage
from polymp.registry import backend
from polymp.support.tree import tree_leaves


class Updater:
    """The engine's part that keeps the optimizer's state. A weight gets it with its first use.

    A framework's own optimizer keeps its state and runs by itself, unless the layout or a replayed
    step needs polymp's equal algorithm.
    """

    def __init__(self, job: Job, zero: ZeroStage) -> None:
        self._job, self._zero, self._optimization = job, zero, job.optimization
        self.states: dict[str, OptimizerState] = {}
        """By the weight's name."""

    def update(
        self,
        shards: Sequence[ParameterShard],
        norm: float,
        loss_scale: float,
        counts_here: Callable[[ParameterShard], bool],
    ) -> None:
        """Unscale and clip the gradients, whose global norm is `norm`, and update the shards."""
        job, native = self._job, self._running_natively()
        groups = [] if native else self._optimization.groups
        clippings = {id(p): g.clipping for g in groups if g.clipping for p in g.parameters}
        factors = gradient_factors(job, shards, norm, loss_scale, counts_here, clippings)
        if native:
            if self.states:
                native_update.hand_over(job, native, self.states)
            native_update.step(job, native, shards, factors)
            return
        self.take_native_state()
        # Backwards, since the norm has left the last gradients in the cache.
        for index, update, states in self._updates(reversed(shards), factors):
            group = groups[index]
            update = update if group.is_plain else _with_extras(update, group)
            if _is_quantized(states[0]):
                quantized.update_quantized_(update, group.algorithm._apply)
            else:
                group.algorithm._apply(update)
            for state in states:
                state.updates = update.step

    def update_on_device(
        self,
        shards: Iterable[ParameterShard],
        settings: Sequence[DeviceSettings],
        compiler: Compiler,
    ) -> list[OptimizerState]:
        """Like `update`, for a step that is replayed. The caller counts in the states returned.

        There are `settings` for each of the plain groups. Their `step` is how many updates the
        weights have had beyond their present count.
        """
        updated: list[OptimizerState] = []
        for index, update, states in self._updates(shards, factors={}):
            counted = replace(settings[index], step=settings[index].step + update.step)
            self._optimization.groups[index].algorithm._apply_on_device(update, counted, compiler)
            updated += states
        return updated

    def take_native_state(self) -> None:
        """Take over any state that a native optimizer has, from earlier steps or from a file."""
        native = self._optimization.native
        if native and native.adapter.has_state():
            self.states = native_update.shards_of_state(self._job, native, self._zero.spans(), True)
            native.adapter.clear_states()
            native.note_state(is_in_engine=True)

    def current_states(self) -> Mapping[str, OptimizerState]:
        """The states to save, whoever holds them. Only polymp's algorithms have any."""
        self._optimization.read()
        if not self._optimization.groups:
            return {}
        if native := self._running_natively():
            spans = self._zero.spans()
            return self.states | native_update.shards_of_state(self._job, native, spans, False)
        self.take_native_state()
        return self.states

    def load(self, states: dict[str, OptimizerState]) -> None:
        """Replace all state with that of a checkpoint."""
        self.states = states
        if native := self._running_natively():
            native.note_state(is_in_engine=False)
            if self._optimization.groups:
                native_update.hand_over(self._job, native, self.states)

    def narrow(self, state: OptimizerState) -> None:
        """Store a state in 8 bits, if that is asked for and it is large enough to gain."""
        is_wanted = self._optimization.is_quantized and not _is_quantized(state)
        if is_wanted and numel(state.moments[0]) >= quantized.SMALLEST:
            state.moments = list(map(quantized.Quantized.of, state.moments, [True, False]))

    def bytes_held(self) -> int:
        native = self._optimization.native
        if native and native.other_algorithm:
            leaves = tree_leaves(native.adapter.state_dict())
            return sum(map(nbytes, filter(backend().tensors.is_tensor, leaves)))
        held = list(self.states.values())
        held += native.adapter.states(self._optimization.moments).values() if native else ()
        return sum(
            x.nbytes if _is_quantized(state) else nbytes(x) for state in held for x in state.moments
        )

    def _running_natively(self) -> AdoptedOptimizer | None:
        """The framework's own optimizer, if its own `step` makes the updates."""
        native = self._optimization.native
        is_plain_loop = native and native.sees_whole_model and self._job.compiling.replay is False
        is_plain_loop = is_plain_loop and not self._optimization.ported_settings
        return native if is_plain_loop or not self._optimization.groups else None

    def _updates(
        self, shards: Iterable[ParameterShard], factors: Mapping[int, float]
    ) -> Iterator[tuple[int, OptimizerUpdate, Sequence[OptimizerState]]]:
        """One update, and so one fused kernel, for all shards with one group, count and factor."""
        groups, shared_count = self._optimization.groups, self._optimization.shared_count
        indices = {id(each): n for n, group in enumerate(groups) for each in group.parameters}
        names = {id(weight.tensor): weight.name for weight in self._job.weights}
        alike: dict[tuple[int, int, float, bool], list[tuple[Tensor, Tensor, OptimizerState]]] = {}
        for shard in shards:
            if (key := id(shard.parameter)) in indices:
                state = self.states.setdefault(names[key], OptimizerState([]))
                self._complete(state, shard.values)
                count = state.updates if shared_count is None else shared_count
                row = shard.values, shard.gradient, state
                kind = indices[key], count + 1, factors.get(key, 1.0), _is_quantized(state)
                alike.setdefault(kind, []).append(row)
        for (index, step, factor, _), rows in alike.items():
            weights, gradients, states = zip(*rows, strict=True)
            moments, group = [state.moments for state in states], groups[index]
            numbers = step, group.lr, group.weight_decay, factor
            yield index, OptimizerUpdate(weights, gradients, moments, *numbers), states

    def _complete(self, state: OptimizerState, like: Tensor) -> None:
        """Add the moments that a state lacks, as zeros."""
        tensors = backend().tensors
        while len(state.moments) < len(self._optimization.moments):
            state.moments.append(tensors.full(like.shape, 0, "float32", tensors.device(like)))
        self.narrow(state)


def _is_quantized(state: OptimizerState) -> bool:
    return bool(state.moments) and isinstance(state.moments[0], quantized.Quantized)


def _with_extras(update: OptimizerUpdate, group: WeightGroup) -> OptimizerUpdate:
    """Apply a group's clipping by value and then its penalties to the gradients, in place."""
    tensors, clipping = backend().tensors, group.clipping
    for weight, gradient in zip(update.weights, update.gradients, strict=True):
        tensors.scale_(gradient, update.gradient_factor)
        if clipping and clipping.by == "value" and group.is_clipped:
            tensors.copy_(gradient, backend().kernels.clamp(gradient, clipping.low, clipping.high))
        if group.l1:
            sign = tensors.cast(weight > 0, "float32") - tensors.cast(weight < 0, "float32")
            tensors.add_(gradient, sign * group.l1)
        if group.l2:
            tensors.add_(gradient, weight * group.l2)
    return replace(update, gradient_factor=1.0)
