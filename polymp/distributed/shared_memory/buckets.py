"""Buckets that lie in shared memory, which the ranks sum without copying them anywhere."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence

import numpy as np

from polymp.distributed.shared_memory.peers import Peers
from polymp.distributed.shared_memory.rounds import shares_of
from polymp.interfaces.types import Array

# With three ranks or more, a partial sum stays in the cache from one term to the next.
_CHUNK = 2**17
_ALIGNMENT = 64


class SharedBuckets:
    def __init__(self, peers: Peers) -> None:
        self._peers, self._numbers = peers, itertools.count()
        self._by_address: dict[int, tuple[int, dict[int, Array]]] = {}
        """Each of this rank's buckets: its number, and the peers' for as long as it lives."""

    def allocate(self, lengths: Sequence[int]) -> list[Array] | None:
        """Collective; float32 zeros. They share one mapping, since each costs a descriptor."""
        padded = (4 * length + -4 * length % _ALIGNMENT for length in lengths)
        *starts, total = itertools.accumulate(padded, initial=0)
        if (memory := self._peers.share(total)) is None:
            return None
        buckets = []
        for start, length in zip(starts, lengths, strict=True):
            views = [each[start : start + 4 * length].view(np.float32) for each in memory]
            buckets.append(own := views[self._peers.rank])
            theirs = {peer: views[peer] for peer in self._peers.others}
            self._by_address[own.ctypes.data] = next(self._numbers), theirs
            weakref.finalize(own, self._by_address.pop, own.ctypes.data)
        return buckets

    def holds(self, flat: Array) -> bool:
        _, theirs = self._by_address.get(flat.ctypes.data, (0, {}))
        return any(each.nbytes == flat.nbytes for each in theirs.values())

    def sum_(self, flat: Array, scatter: bool) -> None:
        """Each rank sums its share, and without `scatter` then copies the others'."""
        peers, (number, theirs) = self._peers, self._by_address[flat.ctypes.data]
        own = shares_of(flat, peers.size)
        terms = {peer: shares_of(each, peers.size) for peer, each in theirs.items()}
        meeting = f"the sum of bucket {number}", flat.nbytes, peers.others
        peers.meet(*meeting)
        with np.errstate(all="ignore"):  # an overflow is for the loss scaler to find
            for start in range(0, len(own[peers.rank]), _CHUNK):
                total = own[peers.rank][start : start + _CHUNK]
                for shares in terms.values():
                    total += shares[peers.rank][start : start + _CHUNK]
        peers.meet(*meeting)
        if not scatter:
            for peer, shares in terms.items():
                own[peer][:] = shares[peer]
            peers.meet(*meeting)  # nobody may change its share while others still read it
