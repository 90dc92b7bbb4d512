"""A transport over shared memory, in the place of the framework's own."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from polymp.distributed.group import Group
from polymp.distributed.messages import all_gather_json
from polymp.distributed.shared_memory.buckets import SharedBuckets
from polymp.distributed.shared_memory.peers import Peers
from polymp.distributed.shared_memory.rounds import MEMORY_BYTES, Rounds, shares_of
from polymp.distributed.shared_memory.worker import Worker
from polymp.errors import check_choice
from polymp.interfaces.runtime import Transport, Wait
from polymp.interfaces.types import FLOAT_DTYPES, Array, Tensor
from polymp.registry import backend


def chosen_transport() -> str:
    """Return "shared" or "native", as `POLYMP_TRANSPORT` asks."""
    name = os.environ.get("POLYMP_TRANSPORT", "").strip().lower() or "shared"
    check_choice("POLYMP_TRANSPORT", name, ("shared", "native"))
    return name


def connect_shared(group: Group, timeout: float) -> Transport | None:
    """Return a shared-memory transport for the group, or None if it must keep the framework's.

    Every rank of the group calls it, and they agree on the answer over the framework's transport.
    """
    is_wanted = chosen_transport() == "shared" and group.device == "cpu"
    can_share = is_wanted and hasattr(os, "memfd_create") and _is_viewable("float32")
    if not all(all_gather_json(can_share, group)):
        return None
    peers = Peers.find(group, group.ranks, timeout)
    windows = peers.share(MEMORY_BYTES) if peers else None
    return SharedTransport(peers, windows) if peers and windows else None


class SharedTransport(Transport):
    """Runs collectives on NumPy views of CPU tensors, in the order in which they were started."""

    name, is_local = "shared", True

    def __init__(self, peers: Peers, windows: Sequence[Array]) -> None:
        self._rank, self._size = peers.rank, peers.size
        self._rounds, self._buckets = Rounds(peers, windows), SharedBuckets(peers)
        self._worker = Worker()
        self.dtypes = [*filter(_is_viewable, FLOAT_DTYPES), "int64", "int32"]

    def allocate(self, lengths: Sequence[int]) -> list[Tensor] | None:
        self._worker.run(lambda: None)  # waits for the operations that were started earlier
        arrays = self._buckets.allocate(lengths)
        return None if arrays is None else [backend().tensors.over_host(array) for array in arrays]

    def all_reduce_(self, tensor: Tensor, op: Literal["sum", "max"]) -> Wait:
        flat = _view(tensor)
        if op == "sum" and self._buckets.holds(flat):
            return self._worker.start(self._buckets.sum_, flat, False)
        combine = np.add if op == "sum" else np.maximum
        return self._worker.start(self._rounds.all_reduce_, flat, combine)

    def sum_shares_(self, tensor: Tensor) -> Wait:
        if self._buckets.holds(flat := _view(tensor)):
            return self._worker.start(self._buckets.sum_, flat, True)
        return self._worker.start(self._rounds.reduce_shares_, shares_of(flat, self._size), np.add)

    def all_gather(self, tensor: Tensor) -> Tensor:
        joined, rows = self._with_own_row(tensor)
        self._all_gather_shards_(rows)
        return joined

    def start_all_gather(self, tensor: Tensor) -> Callable[[], Tensor]:
        joined, rows = self._with_own_row(tensor)
        wait = self._worker.start(self._rounds.all_gather_shards_, rows)
        return lambda: (wait(), joined)[1]

    def _with_own_row(self, tensor: Tensor) -> tuple[Tensor, list[list[Array]]]:
        tensors = backend().tensors
        joined = tensors.full([self._size * tensor.shape[0]], 0, tensors.dtype(tensor), "cpu")
        rows = _view(joined).reshape(self._size, -1)
        rows[self._rank] = _view(tensor)
        return joined, [[row] for row in rows]

    def all_gather_shards_(self, runs: Sequence[Sequence[Tensor]]) -> bool:
        self._all_gather_shards_([[_view(shard) for shard in shards] for shards in runs])
        return True

    def broadcast_(self, tensor: Tensor, source: int) -> None:
        self._all_gather_shards_([[_view(tensor)] * (rank == source) for rank in range(self._size)])

    def send(self, tensor: Tensor, target: int) -> None:
        self._worker.run(self._rounds.pass_on_, _view(tensor), self._rank, target)

    def receive_(self, tensor: Tensor, source: int) -> None:
        self._worker.run(self._rounds.pass_on_, _view(tensor), source, self._rank)

    def _all_gather_shards_(self, shards: list[list[Array]]) -> None:
        self._worker.run(self._rounds.all_gather_shards_, shards)


def _view(tensor: Tensor) -> Array:
    view = backend().tensors.host_view(tensor)
    assert view is not None
    return view


def _is_viewable(dtype: str) -> bool:
    tensors = backend().tensors
    return tensors.host_view(tensors.full([1], 0, dtype, "cpu")) is not None
