"""How stages 0 to 2 lay gradients out in buckets, and cut each bucket over the data ranks."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from polymp.distributed.group import share_of
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Tensor
from polymp.native.arrays import numel
from polymp.native.buckets import Bucket, plan_buckets
from polymp.parallel.zero.stage import ParameterShard
from polymp.registry import backend


def step_buckets(parameters: Sequence[Tensor], tied: Collection[int], limit: int) -> list[Bucket]:
    """Buckets of at most `limit` bytes, in the order in which the backward pass fills them.

    `tied` has the `id` of each weight that is tied across pipeline stages. Such a weight gets a
    bucket of its own, so that its shards have the same bounds on each stage.
    """
    shared = [Bucket([each], "float32") for each in parameters if id(each) in tied]
    return plan_buckets((p for p in reversed(parameters) if id(p) not in tied), limit) + shared


@dataclass(frozen=True)
class BucketShard:
    """One rank's equal slice of a bucket. The last ranks' may reach past the bucket's end."""

    bucket: Bucket
    rank: int
    ranks: int

    @property
    def length(self) -> int:
        return -(-self.bucket.size // self.ranks)

    def of(self, flat: Tensor) -> Tensor:
        """This slice of a flat tensor that has the bucket's layout, as a view."""
        return share_of(flat, self.rank, self.ranks)

    def parameter_shards(self, gradient: Tensor, used: Sequence[bool]) -> list[ParameterShard]:
        """The parts of the used parameters that lie in this slice, given the slice's gradient."""
        view = backend().tensors.view
        return [
            ParameterShard(self.bucket.members[index], values, view(gradient, at, values.shape))
            for index, values, at in self._overlaps()
            if used[index]
        ]

    def publish(self, group: Collectives) -> None:
        """Give every rank the weights that the others have updated in this bucket."""
        shards = (BucketShard(self.bucket, rank, self.ranks) for rank in range(self.ranks))
        group.all_gather_shards_([[values for _, values, _ in s._overlaps()] for s in shards])

    def spans(self) -> dict[int, range]:
        """The elements of each flattened parameter that lie in this slice, by its `id`."""
        spans = {}
        for index, values, at in self._overlaps():
            start = self.rank * self.length + at - self.bucket.offsets[index]
            spans[id(self.bucket.members[index])] = range(start, start + numel(values))
        return spans

    def _overlaps(self) -> Iterator[tuple[int, Tensor, int]]:
        """For each parameter in the slice: its index, a view of that part, and its offset."""
        first = self.rank * self.length
        bucket, view, end = self.bucket, backend().tensors.view, first + self.length
        for index, (offset, size) in enumerate(zip(bucket.offsets, bucket.sizes, strict=True)):
            start, stop = max(offset, first), min(offset + size, end)
            if start < stop:
                values = view(bucket.members[index], start - offset, [stop - start])
                yield index, values, start - first
