"""Turning the ranks' batches into a graph's inputs, which it cuts into equal passes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import oneflow as flow

from polymp import tensor, to_numpy
from polymp.distributed.mesh import Mesh
from polymp.engine.batches import Batch, GlobalBatch
from polymp.errors import SetupError


@dataclass(frozen=True)
class Feed:
    batch: Batch
    """Gives the containers around `arrays`."""
    arrays: list[flow.Tensor]
    """This rank's rows of every pass, one pass after the other."""
    is_split: bool
    """Whether the data ranks share out each pass, or all have the whole of it."""
    shares: list[float]
    """Each pass's part in the mean."""

    def passes(self) -> list[Feed]:
        """A feed for each pass that has weight."""
        pieces = [each.chunk(len(self.shares)) for each in self.arrays]
        return [
            Feed(self.batch, [each[index].clone() for each in pieces], self.is_split, [share])
            for index, share in enumerate(self.shares)
            if share
        ]


def make_feed(batch: GlobalBatch, mesh: Mesh, micro_batch_size: int | None) -> Feed:
    first = batch.shares[0]
    if any(share.layout != first.layout for share in batch.shares):
        raise SetupError(
            "The ranks' batches differ in more than their number of rows, but a graph sees them as "
            'one tensor. Pad them to one shape, or use Trainer(engine="eager").'
        )
    is_even = all(share.rows == first.rows for share in batch.shares)
    if is_even and len({each.rows for each in batch.micro_batches}) == 1:
        own, is_split = batch.micro_batches, True
        counts = np.sum([share.counts for share in batch.shares], axis=0).tolist()
    else:
        own, counts, is_split = _recut(batch, mesh, micro_batch_size)
    # A pass without weight has the loss 0 / 0. Another one, weighted 0, stands in for it.
    heaviest = own[int(np.argmax(counts))]
    passes = [
        (each if count else heaviest).tensors() for each, count in zip(own, counts, strict=True)
    ]
    arrays = [flow.cat(parts) for parts in zip(*passes, strict=True)]
    return Feed(batch.own, arrays, is_split, [count / sum(counts) for count in counts])


def _recut(
    batch: GlobalBatch, mesh: Mesh, micro_batch_size: int | None
) -> tuple[list[Batch], list[float], bool]:
    """Equal passes from unequal batches. A pass that the ranks cannot share runs on each."""
    rows = [share.rows for share in batch.shares]
    everything = batch.own.replaced([_gathered(array, rows, mesh) for array in batch.own.arrays])
    limit = (micro_batch_size or everything.rows) * mesh.dp_size
    sizes = [size for size in range(1, limit + 1) if everything.rows % size == 0]
    shareable = [size for size in sizes if size % mesh.dp_size == 0]
    size = max(shareable or [size for size in sizes if size <= limit // mesh.dp_size])
    passes = everything.split(size)
    counts = [each.count() for each in passes]
    if shareable:
        passes = [each.split(size // mesh.dp_size)[mesh.dp_rank] for each in passes]
    return passes, counts, bool(shareable)


def _gathered(array: flow.Tensor, rows: list[int], mesh: Mesh) -> flow.Tensor:
    """All ranks' rows, in the kind of array that `count_fn` is used to."""
    own = to_numpy(array)
    padded = np.zeros((max(rows), *own.shape[1:]), own.dtype)
    padded[: len(own)] = own
    parts = to_numpy(mesh.dp_group.all_gather(tensor(padded[None])))
    joined = np.concatenate([part[:count] for part, count in zip(parts, rows, strict=True)])
    return joined if isinstance(array, np.ndarray) else tensor(joined)
