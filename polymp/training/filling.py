"""Giving a model that was built under `deferred_weights` this rank's part of its weights."""

from __future__ import annotations

import numpy as np

from polymp.distributed.messages import failing_together
from polymp.engine.job import Job
from polymp.interfaces.types import Array
from polymp.native import deferring, placeholders, walking
from polymp.native.arrays import numel, tensor, to_numpy
from polymp.parallel.stages import release
from polymp.registry import backend


def fill_(job: Job, may_shard: bool) -> set[int]:
    """Fill the placeholders one by one, and return their parameters' `id`s. It is collective.

    With `may_shard`, a rank keeps only what its ZeRO stage and its pipeline stage will.
    """
    tensors, mesh = backend().tensors, job.mesh
    # The largest first, since one whole weight comes on top of the shards so far.
    slots = sorted(deferring.unfilled(job.model), key=lambda slot: -numel(slot.tensor))
    if not slots:
        return set()
    trained = {id(weight.tensor) for weight in job.weights}
    _take_first_ranks_states(job, slots)
    with failing_together(mesh.world_group):
        for slot in slots:
            memory = placeholders.of(slot.tensor)
            assert memory is not None
            if may_shard and not job.stages.is_own(slot.tensor):
                release(slot)
                continue
            values = memory.make().reshape(tuple(slot.tensor.shape))
            if may_shard and job.zero == 3 and mesh.dp_size > 1:
                values = _shard_of(values.reshape(-1), mesh.dp_rank, mesh.dp_size)
                walking.mark_sharded(slot.owner)
            frozen_dtype = memory.stored_as or tensors.dtype(slot.tensor)
            dtype = "float32" if id(slot.tensor) in trained else frozen_dtype
            tensors.set_storage_(slot.tensor, tensor(values, dtype, mesh.device))
            del values
    for layer in walking.distinct_layers(job.model):
        deferring.unguard(layer)
    return {id(slot.tensor) for slot in slots}


def _take_first_ranks_states(job: Job, slots: list[walking.Slot]) -> None:
    """A model that is built whole takes the first rank's weights, so draw as that rank would."""
    for slot in slots:
        memory = placeholders.of(slot.tensor)
        for state in () if memory is None else memory.random_states:
            state[:] = to_numpy(job.mesh.world_group.broadcast(tensor(state)))


def _shard_of(flat: Array, rank: int, ranks: int) -> Array:
    length = -(-len(flat) // ranks)
    part = flat[rank * length : (rank + 1) * length]
    return np.pad(part, (0, length - len(part)))
