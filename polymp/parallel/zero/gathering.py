"""Gathering stage 3's weights a block at a time, and one block ahead of the computation.

Nothing says in advance which weights a model will read. So the first pass of each kind gathers
them one by one and notes their order, and later passes follow that order for as long as it holds.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Tensor
from polymp.native.arrays import numel, to_numpy
from polymp.parallel.gradient_norm import squared_norm
from polymp.parallel.zero.shards import CALL_ELEMENTS, ShardedWeight
from polymp.registry import backend


class Request(NamedTuple):
    weight: ShardedWeight
    dtype: str


class Gatherer:
    """Every data rank must ask it for the same weights in the same order."""

    def __init__(
        self, weights: Sequence[ShardedWeight], group: Collectives, has_user_code: bool
    ) -> None:
        self._weights, self._group, self._has_user_code = weights, group, has_user_code
        self._drifts: list[Tensor] = []
        """How far each prefetched shard's checksum had moved by the time that it was used."""
        self._checks_drift = False
        self._last: dict[str, list[Request]] = {}
        """By the kind of pass, what the last one asked for."""
        self._steady: dict[str, list[Request]] = {}
        self._asked: list[Request] | None = None
        self._expected: deque[list[Request]] = deque()
        self._under_way: deque[_Fetch] = deque()
        self.order: list[int] = []
        """The weights that were asked for since `begin`, for comparing the ranks."""
        self.saw_writes = False
        """Whether a pass has changed a shard. Fetching ahead could then miss the change."""

    def begin(self) -> None:
        self._drop_fetches()
        self.order.clear()
        self._drifts.clear()
        self._seen: list[tuple[str, list[Request]]] = []

    def end(self, any_rank_saw_writes: bool) -> None:
        """Learn from the passes since `begin`, now that the ranks are known to agree on them."""
        for kind, asked in self._seen:
            is_steady = self._last.get(kind, asked) == asked
            self._last[kind], self._steady[kind] = asked, asked if is_steady else []
        self.saw_writes = any_rank_saw_writes
        if any_rank_saw_writes:
            self._steady.clear()

    @contextlib.contextmanager
    def one_pass(self, kind: str) -> Iterator[None]:
        self._drop_fetches()
        self._asked, self._expected = [], _by_block(self._steady.get(kind, []))
        self._checks_drift = self._has_user_code and kind != "backward"
        before = None if self._expected or self.saw_writes else self._checksum()
        try:
            yield
        finally:
            self._seen.append((kind, self._asked))
            self._asked, self._expected = None, deque()
            if before is not None and before != self._checksum():
                self.saw_writes = True

    def finish(self) -> None:
        """Wait for unused prefetches."""
        self._drop_fetches()

    def was_overtaken(self) -> bool:
        """Whether a shard has changed between its prefetch and its use, since `begin`."""
        drifts = backend().kernels.concat(self._drifts, 0) if self._drifts else None
        return drifts is not None and bool(np.nan_to_num(to_numpy(drifts)).any())

    def gather(self, weight: ShardedWeight, dtype: str, is_fresh: bool = False) -> Tensor:
        """Return a whole weight in `dtype`. If it `is_fresh`, it is not one fetched ahead."""
        self.order.append(weight.number)
        request = Request(weight, dtype)
        if self._asked is not None and not is_fresh:
            self._asked.append(request)
            while self._expected and len(self._under_way) < 2:
                self._under_way.append(
                    _Fetch(self._expected.popleft(), self._group, self._checks_drift)
                )
            if self._under_way and self._under_way[0].requests[0] == request:
                fetch = self._under_way[0]
                if request in fetch.checksums:
                    self._drifts.append(_checksum([weight]) - fetch.checksums[request])
                return (fetch if len(fetch.requests) > 1 else self._under_way.popleft()).take()
            self._drop_fetches()
        return _Fetch([request], self._group).take()

    def _drop_fetches(self) -> None:
        self._expected.clear()
        while self._under_way:
            self._under_way.popleft().wait()

    def _checksum(self) -> bytes:
        return to_numpy(_checksum(self._weights)).tobytes()


class _Fetch:
    """Some weights on their way, in one call for each dtype."""

    def __init__(
        self, requests: Sequence[Request], group: Collectives, checksums: bool = False
    ) -> None:
        tensors, self._ranks = backend().tensors, group.size
        self.requests = deque(requests)
        self.checksums = {each: _checksum([each.weight]) for each in requests if checksums}
        self._waits: dict[str, Callable[[], Tensor]] = {}
        self._arrived: dict[str, Tensor] = {}
        self._starts: dict[Request, int] = {}
        for dtype in dict.fromkeys(each.dtype for each in requests):
            length = 0
            alike = dict.fromkeys(each for each in requests if each.dtype == dtype)
            for each in alike:
                self._starts[each], length = length, length + numel(each.weight.shard)
            packed = tensors.full([length], 0, dtype, group.device)
            for each in alike:
                shard = each.weight.shard
                tensors.copy_(tensors.view(packed, self._starts[each], shard.shape), shard)
            self._waits[dtype] = group.start_all_gather(packed)

    def wait(self) -> None:
        for dtype in list(self._waits):
            self._arrived[dtype] = self._waits.pop(dtype)()

    def take(self) -> Tensor:
        """Return the next weight, in memory of its own."""
        self.wait()
        tensors, kernels = backend().tensors, backend().kernels
        weight, dtype = request = self.requests.popleft()
        flat, length = self._arrived[dtype], numel(weight.shard)
        if numel(flat) > length * self._ranks or self.requests:
            rows = kernels.reshape(flat, [self._ranks, -1])
            flat = tensors.clone(kernels.narrow(rows, 1, self._starts[request], length))
        unpadded = tensors.view(flat, 0, weight.shape)
        return unpadded if numel(flat) == weight.size else tensors.clone(unpadded)


def _checksum(weights: Sequence[ShardedWeight]) -> Tensor:
    """Unrecorded, since a recomputed layer must save the same tensors in both of its calls."""
    return squared_norm(backend().autograd.detach(each.shard) for each in weights)


def _by_block(requests: Sequence[Request]) -> deque[list[Request]]:
    runs: deque[list[Request]] = deque()
    block, size = None, 0
    for request in requests:
        if request.weight.block != block or size + request.weight.size > CALL_ELEMENTS:
            runs.append([])
            block, size = request.weight.block, 0
        runs[-1].append(request)
        size += request.weight.size
    return runs
