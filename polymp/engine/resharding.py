"""Taking the optimizer's state along when the eager engine lays its weights out anew."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from polymp.distributed.messages import all_gather_json
from polymp.engine.job import Job
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Tensor
from polymp.optim.weight_groups import OptimizerState
from polymp.registry import backend

_NONE = range(0)


@dataclass(frozen=True)
class StateLayout:
    """A job, and the elements of each weight whose state this rank keeps, by the weight's `id`."""

    job: Job
    spans: Mapping[int, range]


def resharded(
    states: dict[str, OptimizerState], old: StateLayout, new: StateLayout
) -> dict[str, OptimizerState]:
    """Move the states of the weights that remain, by name, out of `states`. It is collective.

    A weight remains if it is the same tensor with the same shape, under whatever name. At most one
    moment is whole at a time.
    """
    group, moved = new.job.mesh.dp_group, {}
    remaining = [
        (name, states.pop(old_name, None), old.spans.get(key, _NONE), new.spans.get(key, _NONE))
        for key, old_name, name in _remaining(old.job, new.job)
    ]
    summaries = [
        [*((state.updates, len(state.moments)) if state else (0, 0)), before != after, before.stop]
        for _, state, before, after in remaining
    ]
    by_weight = zip(*all_gather_json(summaries, group), strict=True)
    for (name, state, before, after), by_rank in zip(remaining, by_weight, strict=True):
        updates, count, has_moved, size = map(max, zip(*by_rank, strict=True))
        if updates and has_moved:
            own = state.wide_moments() if state else [None] * count
            moments = [_recut(moment, size, before, after, group) for moment in own]
            state = OptimizerState(moments, updates)
        if state and after:
            moved[name] = state
    return moved


def _remaining(old: Job, new: Job) -> Iterator[tuple[int, str, str]]:
    """Yield the `id`, the old name and the new name of each weight that keeps its state."""
    old_names = {id(weight.tensor): weight.name for weight in old.weights}
    for weight in new.weights:
        name = old_names.get(id(weight.tensor))
        if name is not None and old.stages.shapes[name] == new.stages.shapes[weight.name]:
            yield id(weight.tensor), name, weight.name


def _recut(
    moment: Tensor | None, size: int, before: range, after: range, group: Collectives
) -> Tensor:
    """Join the ranks' shards of a moment, which do not overlap, and keep the elements `after`."""
    tensors = backend().tensors
    whole = tensors.full([size], 0, "float32", group.device)
    if moment is not None:
        tensors.copy_(tensors.view(whole, before.start, [len(before)]), moment)
    group.start_sum_(whole)()
    return tensors.clone(tensors.view(whole, after.start, [len(after)])) if after else whole
