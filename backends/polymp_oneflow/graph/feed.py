"""Turning the ranks' batches into a graph's inputs, which it cuts into equal micro-batches."""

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
    """One step's inputs to a graph. A pass is the forward and backward of one micro-batch."""

    batch: Batch
    """A batch whose nested containers `arrays` are put back into."""
    arrays: list[flow.Tensor]
    """This rank's rows of every pass, one pass after the other."""
    is_split: bool
    """Whether the data ranks share out each pass, or all have the whole of it."""
    shares: list[float]
    """Each pass's weight in the step's mean loss. The weights add up to 1."""
    rows: list[list[int]]
    """Each pass's rows on all data ranks, by their numbers in the whole batch."""

    def passes(self) -> list[Feed]:
        """Split this into a feed for each pass whose weight is not 0."""
        chunks_by_array = [array.chunk(len(self.shares)) for array in self.arrays]
        return [
            Feed(
                self.batch,
                [chunks[index].clone() for chunks in chunks_by_array],
                self.is_split,
                [share],
                [self.rows[index]],
            )
            for index, share in enumerate(self.shares)
            if share
        ]


def make_feed(batch: GlobalBatch, mesh: Mesh, micro_batch_size: int | None) -> Feed:
    """Arrange a step's batch as passes of one shape, which is all that a graph can run."""
    first = batch.ranks[0]
    if any(share.layout != first.layout for share in batch.ranks):
        raise SetupError(
            "The ranks' batches differ in more than their number of rows, but a graph sees them as "
            'one tensor. Pad them to one shape, or use Trainer(engine="eager").'
        )
    is_even = all(share.rows == first.rows and not share.is_borrowed for share in batch.ranks)
    if is_even and len({micro_batch.rows for micro_batch in batch.micro_batches}) == 1:
        micro_batches, is_split = batch.micro_batches, True
        counts = np.sum([share.counts for share in batch.ranks], axis=0).tolist()
        by_rank = np.arange(batch.rows).reshape(mesh.dp_size, len(counts), -1)
        rows = by_rank.swapaxes(0, 1).reshape(len(counts), -1)
    else:
        micro_batches, counts, is_split = _recut(batch, mesh, micro_batch_size)
        rows = np.arange(batch.rows).reshape(len(counts), -1)
    # A pass without weight has the loss 0 / 0. Another one, weighted 0, stands in for it.
    heaviest = micro_batches[int(np.argmax(counts))]
    passes = [
        (micro_batch if count else heaviest).tensors()
        for micro_batch, count in zip(micro_batches, counts, strict=True)
    ]
    arrays = [flow.cat(parts) for parts in zip(*passes, strict=True)]
    return Feed(
        heaviest, arrays, is_split, [count / sum(counts) for count in counts], rows.tolist()
    )


def _recut(
    batch: GlobalBatch, mesh: Mesh, micro_batch_size: int | None
) -> tuple[list[Batch], list[float], bool]:
    """Gather unequal batches from all data ranks, and cut them into equal passes.

    Return this rank's passes, their counts, and whether the ranks share out each pass. If its rows
    do not divide among them, every rank runs the whole pass.
    """
    rows = [0 if share.is_borrowed else share.rows for share in batch.ranks]
    everything = batch.own.replaced([_gathered(array, rows, mesh) for array in batch.own.arrays])
    limit = (micro_batch_size or everything.rows) * mesh.dp_size
    sizes = [size for size in range(1, limit + 1) if everything.rows % size == 0]
    shareable = [size for size in sizes if size % mesh.dp_size == 0]
    size = max(shareable or [size for size in sizes if size <= limit // mesh.dp_size])
    passes = everything.split(size)
    counts = [one_pass.count() for one_pass in passes]
    if shareable:
        passes = [one_pass.split(size // mesh.dp_size)[mesh.dp_rank] for one_pass in passes]
    return passes, counts, bool(shareable)


def _gathered(array: flow.Tensor, rows: list[int], mesh: Mesh) -> flow.Tensor:
    """Join all data ranks' rows into an array of the same type, which `count_fn` expects."""
    local = to_numpy(array)[: rows[mesh.dp_rank]]
    padded = np.zeros((max(rows), *local.shape[1:]), local.dtype)
    padded[: len(local)] = local
    parts = to_numpy(mesh.dp_group.all_gather(tensor(padded[None])))
    joined = np.concatenate([part[:count] for part, count in zip(parts, rows, strict=True)])
    return joined if isinstance(array, np.ndarray) else tensor(joined)
