"""Turning the ranks' batches into a graph's inputs, which it cuts into equal passes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import oneflow as flow

from polymp import tensor, to_numpy
from polymp.errors import SetupError
from polymp.training.batches import Batch, SharedBatch
from polymp_oneflow.graph.layout import Layout


@dataclass(frozen=True)
class Feed:
    batch: Batch
    """Gives the containers around `arrays`."""
    arrays: list[flow.Tensor]
    shares: list[float]
    """Each pass's part in the mean."""

    def passes(self, layout: Layout) -> list[Feed]:
        """A feed for each pass that has weight."""
        pieces = [
            [layout.spread(piece, x.sbp) for piece in x.to_local().chunk(len(self.shares))]
            if x.is_global
            else x.chunk(len(self.shares))
            for x in self.arrays
        ]
        return [
            Feed(self.batch, [each[index].clone() for each in pieces], [share])
            for index, share in enumerate(self.shares)
            if share
        ]


def make_feed(batch: SharedBatch, layout: Layout, micro_batch_size: int | None) -> Feed:
    first = batch.shares[0]
    if any(share.layout != first.layout for share in batch.shares):
        raise SetupError(
            "The ranks' batches differ in more than their number of rows, but a graph sees them as "
            'one tensor. Pad them to one shape, or use Trainer(engine="eager").'
        )
    is_even = all(share.rows == first.rows for share in batch.shares)
    if is_even and len({each.rows for each in batch.micro_batches}) == 1:
        own, sbp = batch.micro_batches, layout.by_rows
        counts = np.sum([share.counts for share in batch.shares], axis=0).tolist()
    else:
        own, counts, is_split = _recut(batch, layout, micro_batch_size)
        sbp = layout.by_rows if is_split else layout.whole
    # A pass without weight has the loss 0 / 0. Another one, weighted 0, stands in for it.
    heaviest = own[int(np.argmax(counts))]
    passes = [
        (each if count else heaviest).tensors() for each, count in zip(own, counts, strict=True)
    ]
    arrays = [layout.spread(flow.cat(parts), sbp) for parts in zip(*passes, strict=True)]
    return Feed(batch.own, arrays, [count / sum(counts) for count in counts])


def _recut(
    batch: SharedBatch, layout: Layout, micro_batch_size: int | None
) -> tuple[list[Batch], list[float], bool]:
    """Equal passes from unequal batches. A pass that the ranks cannot share runs on each."""
    mesh = layout.mesh
    rows = [share.rows for share in batch.shares]
    everything = batch.own.replaced([_gathered(array, rows, layout) for array in batch.own.arrays])
    limit = (micro_batch_size or everything.rows) * mesh.dp_size
    sizes = [size for size in range(1, limit + 1) if everything.rows % size == 0]
    shareable = [size for size in sizes if size % mesh.dp_size == 0]
    size = max(shareable or [size for size in sizes if size <= limit // mesh.dp_size])
    passes = everything.split(size)
    counts = [each.count() for each in passes]
    if shareable:
        passes = [each.split(size // mesh.dp_size)[mesh.dp_rank] for each in passes]
    return passes, counts, bool(shareable)


def _gathered(array: flow.Tensor, rows: list[int], layout: Layout) -> flow.Tensor:
    """All ranks' rows, in the kind of array that `count_fn` is used to."""
    own = to_numpy(array)
    padded = np.zeros((max(rows), *own.shape[1:]), own.dtype)
    padded[: len(own)] = own
    parts = to_numpy(layout.mesh.dp_group.all_gather(tensor(padded[None])))
    joined = np.concatenate([part[:count] for part, count in zip(parts, rows, strict=True)])
    return joined if isinstance(array, np.ndarray) else tensor(joined)
