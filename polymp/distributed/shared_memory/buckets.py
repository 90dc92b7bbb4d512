"""Gradient buckets that live in shared memory, so that the ranks can sum them in place."""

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
    """Allocates buckets that every peer can read, and recognises them later by their address."""

    def __init__(self, peers: Peers) -> None:
        self._peers, self._numbers = peers, itertools.count()
        self._by_address: dict[int, tuple[int, dict[int, Array]]] = {}
        """For each live bucket of this rank, its serial number and the peers' matching buckets."""

    def allocate(self, lengths: Sequence[int]) -> list[Array] | None:
        """Return float32 buckets of zeros, or None if memory is refused. Every rank calls it.

        The buckets share one mapping, since each mapping costs a file descriptor.
        """
        padded = (4 * length + -4 * length % _ALIGNMENT for length in lengths)
        *starts, total = itertools.accumulate(padded, initial=0)
        if (memory := self._peers.share(total)) is None:
            return None
        buckets = []
        for start, length in zip(starts, lengths, strict=True):
            views = [region[start : start + 4 * length].view(np.float32) for region in memory]
            buckets.append(bucket := views[self._peers.rank])
            peer_buckets = {peer: views[peer] for peer in self._peers.others}
            self._by_address[bucket.ctypes.data] = next(self._numbers), peer_buckets
            weakref.finalize(bucket, self._by_address.pop, bucket.ctypes.data)
        return buckets

    def holds(self, flat: Array) -> bool:
        """Whether `flat` is the whole of a bucket from `allocate`."""
        _, peer_buckets = self._by_address.get(flat.ctypes.data, (0, {}))
        return any(bucket.nbytes == flat.nbytes for bucket in peer_buckets.values())

    def sum_(self, flat: Array, scatter: bool) -> None:
        """Sum a bucket over the ranks, in place.

        Each rank sums its own share. Without `scatter`, it then copies the other ranks' shares.
        """
        peers, (number, peer_buckets) = self._peers, self._by_address[flat.ctypes.data]
        own_shares = shares_of(flat, peers.size)
        peer_shares = {peer: shares_of(bucket, peers.size) for peer, bucket in peer_buckets.items()}
        meeting = f"the sum of bucket {number}", flat.nbytes, peers.others
        peers.meet(*meeting)
        with np.errstate(all="ignore"):  # an overflow is for the loss scaler to find
            for start in range(0, len(own_shares[peers.rank]), _CHUNK):
                total = own_shares[peers.rank][start : start + _CHUNK]
                for shares in peer_shares.values():
                    total += shares[peers.rank][start : start + _CHUNK]
        peers.meet(*meeting)
        if not scatter:
            for peer, shares in peer_shares.items():
                own_shares[peer][:] = shares[peer]
            peers.meet(*meeting)  # nobody may change its share while others still read it
