"""Counting what this rank hands to its transports."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Traffic:
    """Operations, and the bytes that a ring or an exchange of shards sends for them."""

    calls: int = 0
    bytes: float = 0

    def __sub__(self, earlier: Traffic) -> Traffic:
        return Traffic(self.calls - earlier.calls, self.bytes - earlier.bytes)


_total = Traffic()


def note(sent: float) -> None:
    global _total
    _total = Traffic(_total.calls + 1, _total.bytes + sent)


def so_far() -> Traffic:
    return _total
