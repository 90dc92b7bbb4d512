"""What the stages have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from polymp.distributed.group import share_of
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Tensor
from polymp.native.arrays import numel
from polymp.native.buckets import Bucket, plan_buckets
from polymp.registry import backend


@dataclass(frozen=True)
class ParameterShard:
    """Flat views of the run of a parameter that this rank updates, and of its summed gradient."""

    parameter: Tensor
    values: Tensor
    gradient: Tensor


class ZeroStage(ABC):
    """A step is `begin`, the passes, `finish`, the update of the pieces, `publish` and `end`."""

    shards_updates = True
    """Whether each data rank has pieces of its own."""
    lockstep = True
    """Whether every pass communicates, so that all data ranks must run equally many."""
    gradient_bytes = 0
    """Of the summed gradients that this rank held at the end of the last step."""

    def installed(self) -> AbstractContextManager[object]:
        """Around every use of the model."""
        return nullcontext()

    def forward(self) -> AbstractContextManager[object]:
        """Around each forward pass."""
        return nullcontext()

    @abstractmethod
    def begin(self, passes: int) -> None: ...

    def backward(self, run: Callable[[], None], counts: bool) -> None:
        """Run a backward pass. One that does not count is only there to keep in lockstep."""
        run()

    @abstractmethod
    def finish(self) -> list[ParameterShard]:
        """This rank's pieces of the parameters that any data rank has used."""

    def publish(self) -> None:  # noqa: B027 - optional
        """Hand the updated pieces to the other data ranks."""

    @abstractmethod
    def end(self) -> None:
        """Also after a step that failed or was skipped."""

    def whole(self, tensor: Tensor) -> Tensor:
        """A tensor of the model as it would be without ZeRO."""
        return tensor

    def held_from(self, tensor: Tensor) -> int | None:
        """Where a sharded tensor of the model starts in its flattened whole."""
        return None

    @abstractmethod
    def spans(self) -> dict[int, range]:
        """The elements of each parameter that this rank's pieces cover, by its `id`."""


def whole_shards(parameters: Sequence[Tensor]) -> list[ParameterShard]:
    """One for each parameter that has a gradient."""
    tensors, grad = backend().tensors, backend().autograd.grad

    def flat(tensor: Tensor) -> Tensor:
        packed = tensor if tensors.is_contiguous(tensor) else tensors.clone(tensor)
        return tensors.view(packed, 0, [numel(packed)])

    return [
        ParameterShard(each, flat(each), flat(gradient))
        for each in parameters
        if (gradient := grad(each)) is not None
    ]


def step_buckets(parameters: Sequence[Tensor], tied: Collection[int], limit: int) -> list[Bucket]:
    """In the order of the backward pass.

    A weight that is tied across pipeline stages gets a bucket of its own, so that its shards have
    the same bounds on each of them.
    """
    shared = [Bucket([each], "float32") for each in parameters if id(each) in tied]
    return plan_buckets((p for p in reversed(parameters) if id(p) not in tied), limit) + shared


@dataclass(frozen=True)
class BucketShard:
    """One rank's equal run of a bucket. The last ranks' may reach past the bucket's end."""

    bucket: Bucket
    rank: int
    ranks: int

    @property
    def length(self) -> int:
        return -(-self.bucket.size // self.ranks)

    def of(self, flat: Tensor) -> Tensor:
        """Its view of a flat tensor that has the bucket's layout."""
        return share_of(flat, self.rank, self.ranks)

    def pieces(self, gradient: Tensor, used: Sequence[bool]) -> list[ParameterShard]:
        view = backend().tensors.view
        return [
            ParameterShard(self.bucket.members[index], values, view(gradient, at, values.shape))
            for index, values, at in self._runs()
            if used[index]
        ]

    def publish(self, group: Collectives) -> None:
        shards = (BucketShard(self.bucket, rank, self.ranks) for rank in range(self.ranks))
        group.all_gather_shards_([[values for _, values, _ in shard._runs()] for shard in shards])

    def spans(self) -> dict[int, range]:
        spans = {}
        for index, values, at in self._runs():
            start = self.rank * self.length + at - self.bucket.offsets[index]
            spans[id(self.bucket.members[index])] = range(start, start + numel(values))
        return spans

    def _runs(self) -> Iterator[tuple[int, Tensor, int]]:
        """Each member that it overlaps: its index, the overlap's view, and where that lies here."""
        first = self.rank * self.length
        bucket, view, end = self.bucket, backend().tensors.view, first + self.length
        for index, (offset, size) in enumerate(zip(bucket.offsets, bucket.sizes, strict=True)):
            start, stop = max(offset, first), min(offset + size, end)
            if start < stop:
                values = view(bucket.members[index], start - offset, [stop - start])
                yield index, values, start - first
