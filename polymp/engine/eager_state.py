"""The eager engine's weights and moments, on their way to and from a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

from polymp.engine.contract import CheckpointSource, StateShard
from polymp.engine.job import Job
from polymp.engine.updater import State, Updater
from polymp.interfaces.types import Tensor
from polymp.native import walking
from polymp.native.arrays import exact_array, numel, tensor
from polymp.parallel.zero.stage import ParameterShard, ZeroStage
from polymp.registry import backend


def runs(job: Job, store: ZeroStage, states: Mapping[str, State]) -> Iterator[StateShard]:
    spans, is_first = store.spans(), job.mesh.dp_rank == 0
    trainable = {id(weight.tensor) for weight in job.weights}
    for slot in _own_slots(job):
        own, span = slot.tensor, spans.get(id(slot.tensor))
        is_cut = store.shards_updates and id(own) in trainable
        if (start := store.held_from(own)) is not None:
            yield StateShard(own, "weight", start, exact_array(own))
        elif is_cut and span:
            values = backend().tensors.view(own, span.start, [len(span)])
            yield StateShard(own, "weight", span.start, exact_array(values))
        elif is_first and not is_cut:
            yield StateShard(own, "weight", 0, exact_array(own).reshape(-1))
        if span and slot.name in states and (is_cut or is_first):
            moments = zip(job.optimizer.moments, states[slot.name].moments, strict=True)
            yield from (
                StateShard(own, role, span.start, exact_array(each)) for role, each in moments
            )


def gradients(job: Job, store: ZeroStage, pieces: Iterable[ParameterShard]) -> Iterator[StateShard]:
    spans = store.spans()
    for each in pieces if store.shards_updates or job.mesh.dp_rank == 0 else ():
        start = spans[id(each.parameter)].start
        yield StateShard(each.parameter, "gradient", start, exact_array(each.gradient))


def prepare_load(
    job: Job, store: ZeroStage, updater: Updater, saved: CheckpointSource
) -> Callable[[], None]:
    tensors, spans, roles = backend().tensors, store.spans(), job.optimizer.moments
    own = [slot.tensor for slot in _own_slots(job) if saved.has(slot.tensor)]
    weights = [(t, saved.read(t, "weight", store.held_from(t) or 0, numel(t))) for t in own]
    moments = {
        weight: [saved.read(weight.tensor, role, span.start, len(span)) for role in roles]
        for weight in job.weights
        if (span := spans.get(id(weight.tensor))) and saved.updates_of(weight.tensor)
    }

    def commit() -> None:
        while weights:
            target, values = weights.pop()
            tensors.copy_(target, _like(target, values.reshape(target.shape)))
        updater.states.clear()
        while moments:
            weight, arrays = moments.popitem()
            loaded = [_like(weight.tensor, each) for each in arrays]
            updater.states[weight.name] = State(loaded, saved.updates_of(weight.tensor))

    return commit


def _own_slots(job: Job) -> list[walking.Slot]:
    persistent = walking.distinct(slot for slot in job.stages.slots if slot.persistent)
    return [slot for slot in persistent if job.mesh.pp_rank in job.stages.holders_of(slot)]


def _like(model: Tensor, values: object) -> Tensor:
    tensors = backend().tensors
    return tensor(values, tensors.dtype(model), tensors.device(model))
