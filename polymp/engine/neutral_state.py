"""A job's tensors and shards, by the names and in the boxes that a checkpoint has them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from polymp.checkpoint import checksums, placement
from polymp.distributed.messages import all_gather_json
from polymp.engine.contract import Engine, StateShard
from polymp.engine.job import Job
from polymp.interfaces.types import Array, Shape
from polymp.weights import entries
from polymp.weights.entries import ModelEntry


def names_by_tensor(job: Job) -> dict[int, list[ModelEntry]]:
    """The neutral names of each of the model's tensors, by its `id`. A tied one has several."""
    return entries.by_tensor(entries.describe(job.model, job.stages.shapes))


def neutral_boxes(
    job: Job, shards: Iterable[StateShard]
) -> Iterator[tuple[ModelEntry, StateShard, Iterator[tuple[Shape, Array]]]]:
    """Cut shards into the checkpoint's boxes, leaving out those that another rank also holds."""
    mesh, names = job.mesh, names_by_tensor(job)
    for shard in shards:
        entry = names[id(shard.tensor)][0]
        is_first_holder = job.stages.holders_of(entry.slot)[0] == mesh.pp_rank
        if is_first_holder and (entry.slot.split or mesh.tp_rank == 0):
            shape = job.stages.shapes[entry.slot.name]
            yield entry, shard, placement.to_boxes(entry, shape, shard.start, shard.values)


def weight_checksums(job: Job, engine: Engine, names: Collection[str]) -> dict[str, str]:
    """The checksums of the weights of these neutral names, in hexadecimal. It is collective."""
    own, sums = Counter[str](), Counter[str]()
    for entry, _, boxes in neutral_boxes(job, engine.state_shards(moments=False)):
        if entry.name in names:
            own[entry.name] += sum(checksums.of_box(offset, values) for offset, values in boxes)
    for theirs in all_gather_json(own, job.mesh.world_group):
        sums.update(theirs)
    return {name: f"{sums[name] % checksums.MODULUS:016x}" for name in names}
