"""The eager engine's weights and optimizer state, on their way to and from a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import product, zip_longest

import numpy as np

from polymp.engine.contract import CheckpointSource, StateShard
from polymp.engine.job import Job
from polymp.engine.updater import Updater
from polymp.errors import CheckpointError, SetupError
from polymp.interfaces.types import Array, Tensor
from polymp.native import walking
from polymp.native.arrays import exact_array, numel, tensor
from polymp.optim.weight_groups import OptimizerState
from polymp.parallel.zero.stage import ParameterShard, ZeroStage
from polymp.registry import backend


def state_shards(
    job: Job, zero: ZeroStage, states: Mapping[str, OptimizerState]
) -> Iterator[StateShard]:
    """What this data rank saves: its own shards, and on the first one whatever is not sharded."""
    spans, is_first = zero.spans(), job.mesh.dp_rank == 0
    trainable = {id(weight.tensor) for weight in job.weights}
    for slot in _own_slots(job):
        own, span = slot.tensor, spans.get(id(slot.tensor))
        is_sharded = zero.shards_updates and id(own) in trainable
        if (start := zero.offset_in_whole(own)) is not None:
            yield StateShard(own, "weight", start, exact_array(own))
        elif is_sharded and span:
            values = backend().tensors.view(own, span.start, [len(span)])
            yield StateShard(own, "weight", span.start, exact_array(values))
        elif is_first and not is_sharded:
            yield StateShard(own, "weight", 0, exact_array(own).reshape(-1))
        state = states.get(slot.name)
        if span and state and state.updates and (is_sharded or is_first):
            # A weight lacks a buffer if its last update came before the momentum was turned on.
            for role, moment in zip_longest(job.optimization.moments, state.wide_moments()):
                array = np.zeros(len(span), "float32") if moment is None else exact_array(moment)
                yield StateShard(own, role, span.start, array)


def gradients(job: Job, zero: ZeroStage, shards: Iterable[ParameterShard]) -> Iterator[StateShard]:
    """Like `state_shards`, for the gradients of a step that is being recorded."""
    spans = zero.spans()
    for shard in shards if zero.shards_updates or job.mesh.dp_rank == 0 else ():
        start = spans[id(shard.parameter)].start
        yield StateShard(shard.parameter, "gradient", start, exact_array(shard.gradient))


def prepare_load(
    job: Job, zero: ZeroStage, updater: Updater, source: CheckpointSource
) -> Callable[[], None]:
    """Verify this rank's part of a checkpoint, and return the function that puts it in place.

    Each tensor is read twice, so that only one at a time is in memory beside the state itself.
    """
    tensors, spans, roles = backend().tensors, zero.spans(), job.optimization.moments
    own = [
        slot.tensor for slot in _own_slots(job) if numel(slot.tensor) and source.has(slot.tensor)
    ]
    trained = [w for w in job.weights if spans.get(id(w.tensor)) and source.updates_of(w.tensor)]

    def read(target: Tensor, role: str) -> Array:
        if role == "weight":
            return source.read(target, role, zero.offset_in_whole(target) or 0, numel(target))
        return source.read(target, role, spans[id(target)].start, len(spans[id(target)]))

    for target, role in [*product(own, ["weight"]), *product((w.tensor for w in trained), roles)]:
        read(target, role)

    def commit() -> None:
        updater.states.clear()  # their memory is needed for the new ones
        states = {}
        try:
            for target in own:
                tensors.copy_(target, _like(target, read(target, "weight").reshape(target.shape)))
            for weight in trained:
                loaded = [_like(weight.tensor, read(weight.tensor, role)) for role in roles]
                states[weight.name] = OptimizerState(loaded, source.updates_of(weight.tensor))
                updater.narrow(states[weight.name])
        except SetupError as error:  # which would mean that nothing has changed
            raise CheckpointError(f"The checkpoint changed while it was loaded: {error}") from error
        updater.load(states)

    return commit


def _own_slots(job: Job) -> list[walking.Slot]:
    """The persistent tensors of this rank's pipeline stage."""
    persistent = walking.distinct(slot for slot in job.stages.slots if slot.persistent)
    return [slot for slot in persistent if job.mesh.pp_rank in job.stages.holders_of(slot)]


def _like(example: Tensor, values: object) -> Tensor:
    tensors = backend().tensors
    return tensor(values, tensors.dtype(example), tensors.device(example))
