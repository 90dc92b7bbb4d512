"""Collectives on flat NumPy arrays, streamed through a window of shared memory in rounds.

In a round each rank fills one of its two windows, meets the others, and reads theirs. The windows
take turns, so that nobody still reads one when its owner comes to fill it again.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from polymp.distributed.shared_memory.peers import Peers
from polymp.interfaces.types import Array

# Small enough to stay in the cache between its writer and its readers.
WINDOW_BYTES = 4 * 2**20
MEMORY_BYTES = 3 * WINDOW_BYTES
"""A rank's two windows for collectives, and one for what it sends to a single peer."""


class Rounds:
    """The collectives of one group. `memory` has each rank's region of `MEMORY_BYTES`."""

    def __init__(self, peers: Peers, memory: Sequence[Array]) -> None:
        self._memory = memory
        self._peers, self._rank, self._others = peers, peers.rank, peers.others
        self._windows = itertools.cycle(
            [region[start : start + WINDOW_BYTES] for region in memory]
            for start in (0, WINDOW_BYTES)
        )

    def all_reduce_(self, flat: Array, combine: np.ufunc) -> None:
        """Reduce `flat` in place. One rank computes each element, so all get the same bits."""
        length = self._lane_length(flat) * self._peers.size
        for start in range(0, len(flat), length):
            shares = shares_of(flat[start : start + length], self._peers.size)
            self.reduce_shares_(shares, combine, flat.nbytes)
            self.all_gather_shards_([[share] for share in shares])

    def reduce_shares_(self, shares: Sequence[Array], combine: np.ufunc, label: int = 0) -> None:
        """Reduce-scatter in place: combine every rank's `shares[r]` into rank r's.

        `label` is the size in bytes on which the ranks must agree, by default that of all shares.
        """
        own_share, length = shares[self._rank], self._lane_length(shares[0])
        label = label or sum(share.nbytes for share in shares)
        for start in range(0, max(map(len, shares)), length):
            windows = [window.view(own_share.dtype) for window in next(self._windows)]
            for peer in self._others:
                part = shares[peer][start : start + length]
                windows[self._rank][peer * length :][: len(part)] = part
            self._peers.meet(f"{combine.__name__} {own_share.dtype.str}", label, self._others)
            part = own_share[start : start + length]
            with np.errstate(all="ignore"):  # an overflow is for the loss scaler to find
                for peer in self._others:
                    combine(part, windows[peer][self._rank * length :][: len(part)], out=part)

    def all_gather_shards_(self, shards: Sequence[Sequence[Array]]) -> None:
        """Give the arrays `shards[r]`, on every rank, the values that they have on rank r."""
        label = sum(shard.nbytes for of_rank in shards for shard in of_rank)
        for loads in itertools.zip_longest(*map(_window_loads, shards), fillvalue=()):
            windows = next(self._windows)
            for place, part in loads[self._rank]:
                windows[self._rank][place] = part
            self._peers.meet("a gather", label, self._others)
            for peer in self._others:
                for place, part in loads[peer]:
                    part[:] = windows[peer][place]

    def pass_on_(self, flat: Array, source: int, target: int) -> None:
        """Copy `flat` from the rank `source` to the rank `target`. Only these two take part."""
        window = self._memory[source][2 * WINDOW_BYTES :]
        peer = [target if source == self._rank else source]
        for ((place, part),) in _window_loads([flat]):
            if source == self._rank:
                window[place] = part
            self._peers.meet(f"a send by {source}", flat.nbytes, peer)
            if target == self._rank:
                part[:] = window[place]
            self._peers.meet(f"a send by {source}", flat.nbytes, peer)

    def _lane_length(self, like: Array) -> int:
        """Return the elements in a lane, the part of a window that is meant for one rank."""
        return WINDOW_BYTES // (self._peers.size * like.itemsize)


def shares_of(flat: Array, ranks: int) -> list[Array]:
    """Cut `flat` into an equal view for each rank. The last views may be short or empty."""
    length = -(-len(flat) // ranks)
    return [flat[rank * length : (rank + 1) * length] for rank in range(ranks)]


def _window_loads(arrays: Sequence[Array]) -> Iterator[list[tuple[slice, Array]]]:
    """Yield what fills a window in each round: slices of it, with the arrays' bytes for each."""
    load, used = [], 0
    for array in arrays:
        rest = array.view(np.uint8)
        while len(rest):
            part, rest = rest[: WINDOW_BYTES - used], rest[WINDOW_BYTES - used :]
            load.append((slice(used, used + len(part)), part))
            used += len(part)
            if used == WINDOW_BYTES:
                yield load
                load, used = [], 0
    if load:
        yield load
