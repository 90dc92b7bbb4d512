"""The eager engine's weights and moments, on their way to and from a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

from polymp import layers
from polymp.arrays import exact_array, numel, tensor
from polymp.interfaces.engine import Run, Saved
from polymp.interfaces.types import Tensor
from polymp.parallel.zero.store import Piece, Store
from polymp.registry import backend
from polymp.training.job import Job
from polymp.training.updater import State, Updater


def runs(job: Job, store: Store, states: Mapping[str, State]) -> Iterator[Run]:
    spans, is_first = store.spans(), job.mesh.dp_rank == 0
    trainable = {id(weight.tensor) for weight in job.weights}
    for slot in _own_slots(job):
        own, span = slot.tensor, spans.get(id(slot.tensor))
        is_cut = store.shards_updates and id(own) in trainable
        if (start := store.held_from(own)) is not None:
            yield Run(own, "weight", start, exact_array(own))
        elif is_cut and span:
            values = backend().tensors.view(own, span.start, [len(span)])
            yield Run(own, "weight", span.start, exact_array(values))
        elif is_first and not is_cut:
            yield Run(own, "weight", 0, exact_array(own).reshape(-1))
        if span and slot.name in states and (is_cut or is_first):
            moments = zip(job.optimizer.moments, states[slot.name].moments, strict=True)
            yield from (Run(own, role, span.start, exact_array(each)) for role, each in moments)


def gradients(job: Job, store: Store, pieces: Iterable[Piece]) -> Iterator[Run]:
    spans = store.spans()
    for each in pieces if store.shards_updates or job.mesh.dp_rank == 0 else ():
        start = spans[id(each.parameter)].start
        yield Run(each.parameter, "gradient", start, exact_array(each.gradient))


def prepare_load(job: Job, store: Store, updater: Updater, saved: Saved) -> Callable[[], None]:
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


def _own_slots(job: Job) -> list[layers.Slot]:
    persistent = layers.distinct(slot for slot in job.stages.slots if slot.persistent)
    return [slot for slot in persistent if job.mesh.pp_rank in job.stages.holders_of(slot)]


def _like(model: Tensor, values: object) -> Tensor:
    tensors = backend().tensors
    return tensor(values, tensors.dtype(model), tensors.device(model))
