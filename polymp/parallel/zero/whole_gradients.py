"""Stages 0 and 1: every data rank holds all weights and all gradients."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from polymp.interfaces.all_reduce import DEFAULT_BUCKET_BYTES
from polymp.interfaces.types import Tensor
from polymp.native.arrays import nbytes
from polymp.parallel.reducer import GradientReducer
from polymp.parallel.summation import Summation
from polymp.parallel.zero.bucket_shards import BucketShard, step_buckets
from polymp.parallel.zero.stage import ParameterShard, ZeroStage


class WholeGradients(ZeroStage):
    """Accumulates gradients in buckets, and sums those during the step's last backward pass."""

    communicates_each_pass = False

    def __init__(
        self,
        parameters: Sequence[Tensor],
        tied: Collection[int],
        summation: Summation,
        shards_updates: bool,
    ) -> None:
        self.shards_updates, self._summation, group = shards_updates, summation, summation.group
        self._buckets = step_buckets(parameters, tied, DEFAULT_BUCKET_BYTES)
        place = (group.rank, group.size) if shards_updates else (0, 1)
        self._shards = [BucketShard(bucket, *place) for bucket in self._buckets]
        self._reducer: GradientReducer | None = None

    def begin(self, passes: int) -> None:
        if self._reducer is None:  # only now, since a trainer that just evaluates needs none
            # Each loss carries its share of the whole batch, so gradients are not averaged.
            self._reducer = GradientReducer(self._buckets, self._summation, divisor=1)
            self.gradient_bytes = sum(map(nbytes, self._reducer.flats))
        self._reducer.clear()
        self._reducer.begin(passes)

    def backward(self, run: Callable[[], None], counts: bool) -> None:
        assert self._reducer is not None
        run()
        self._reducer.end_pass()

    def finish(self) -> list[ParameterShard]:
        assert self._reducer is not None
        by_bucket = zip(self._shards, self._reducer.flats, self._reducer.finish(), strict=True)
        return [
            each
            for shard, flat, used in by_bucket
            for each in shard.parameter_shards(shard.of(flat), used)
        ]

    def publish(self) -> None:
        for shard in self._shards if self.shards_updates else ():
            shard.publish(self._summation.group)

    def spans(self) -> dict[int, range]:
        return {key: span for shard in self._shards for key, span in shard.spans().items()}

    def end(self) -> None:
        if self._reducer is not None:
            self._reducer.stop()
