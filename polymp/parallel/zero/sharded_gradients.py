"""Stage 2: a whole gradient lives only until its bucket is summed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from polymp.interfaces.runtime import Wait
from polymp.interfaces.types import Tensor
from polymp.native.arrays import nbytes
from polymp.parallel.gradient_hooks import (
    LateGradients,
    SpentGradient,
    awaited_members,
    true_anywhere,
    watch_gradients,
)
from polymp.parallel.summation import Summation
from polymp.parallel.zero.bucket_shards import BucketShard, step_buckets
from polymp.parallel.zero.stage import ParameterShard, ZeroStage
from polymp.registry import backend

# Small, since two buckets are alive at a time: one filling, and one on its way.
_BUCKET_BYTES = 16 * 2**20


class ShardedGradients(ZeroStage):
    """Sums each bucket in every backward pass, and keeps only this rank's shard of the sum."""

    def __init__(
        self, parameters: Sequence[Tensor], tied: Collection[int], summation: Summation
    ) -> None:
        self._summation, self._group = summation, summation.group
        group = summation.group
        self._buckets = step_buckets(parameters, tied, _BUCKET_BYTES)
        self._shards = [BucketShard(bucket, group.rank, group.size) for bucket in self._buckets]
        self._sums: dict[int, Tensor] = {}
        self._filling: dict[int, Tensor] = {}
        self._in_flight: tuple[int, Tensor, Wait] | None = None
        self._missing: list[set[int]] = []
        """By bucket, the members that still lack a gradient. Empty outside a backward pass."""
        self._sent, self._counts = 0, True
        self._spent, self._late = SpentGradient(), LateGradients(self._buckets)
        watch_gradients(self._buckets, self._before_gradient, self._on_gradient)

    def begin(self, passes: int) -> None:
        self._used = [[False] * len(bucket.members) for bucket in self._buckets]
        for bucket in self._buckets:
            for parameter in bucket.members:
                backend().autograd.set_grad(parameter, None)

    def backward(self, run: Callable[[], None], counts: bool) -> None:
        self._missing = awaited_members(self._buckets)
        self._sent, self._counts = 0, counts
        run()
        self._spent.free()
        unreported = [(number, i) for number, each in enumerate(self._missing) for i in each]
        for number, index in unreported:  # see `watch_gradients`
            self._on_gradient(number, index)
            self._spent.free()
        self._missing = []
        while self._sent < len(self._buckets):
            self._send_next()

    def finish(self) -> list[ParameterShard]:
        self._collect_sum()
        self.gradient_bytes = sum(map(nbytes, self._sums.values()))
        late, *used = true_anywhere([self._late.flags(), *self._used], self._group)
        for number, summed in self._late.sums(late, self._summation):
            backend().tensors.add_(self._sums[number], self._shards[number].of(summed))
        return [
            each
            for number, shard in enumerate(self._shards)
            for each in shard.parameter_shards(self._sums[number], used[number])
        ]

    def publish(self) -> None:
        for shard in self._shards:
            shard.publish(self._group)

    def spans(self) -> dict[int, range]:
        return {key: span for shard in self._shards for key, span in shard.spans().items()}

    def end(self) -> None:
        self._collect_sum()
        self._spent.free()
        self._sums, self._filling, self._missing = {}, {}, []
        self._late = LateGradients(self._buckets)

    def _before_gradient(self, number: int, index: int) -> None:
        self._spent.free()

    def _on_gradient(self, number: int, index: int) -> None:
        if not self._missing:
            return
        bucket, tensors = self._buckets[number], backend().tensors
        gradient = backend().autograd.grad(bucket.members[index])
        if self._counts and gradient is not None:
            self._used[number][index] = True
            if number < self._sent:
                self._late.add(number, index, gradient)
            else:
                if number not in self._filling:
                    self._filling[number] = bucket.allocate()
                move = tensors.copy_ if index in self._missing[number] else tensors.add_
                move(bucket.view(self._filling[number], index), gradient)
        self._spent.hold(bucket.members[index])
        self._missing[number].discard(index)
        while self._sent < len(self._buckets) and not self._missing[self._sent]:
            self._send_next()

    def _send_next(self) -> None:
        self._collect_sum()
        number = self._sent
        flat = (
            self._filling.pop(number)
            if number in self._filling
            else self._buckets[number].allocate()
        )
        self._in_flight = number, flat, self._summation.start_(flat, self._buckets[number].sizes)
        self._sent += 1

    def _collect_sum(self) -> None:
        """Keep this rank's shard of the bucket that is on its way, and let the rest go."""
        if self._in_flight is None:
            return
        (number, flat, wait), self._in_flight = self._in_flight, None
        wait()
        own = self._shards[number].of(flat)
        if number in self._sums:
            backend().tensors.add_(self._sums[number], own)
        else:
            self._sums[number] = backend().tensors.clone(own)
