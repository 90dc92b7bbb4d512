"""Cutting a corpus into windows of tokens, as batches for next-token prediction."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.types import Array

_IGNORED = -100
_SHUFFLE_ROUNDS = 6


class TrainingWindows:
    """Training batches, of which each epoch has every window once, in an order set by the seed."""

    def __init__(self, tokens: Array, length: int, seed: int, source: str) -> None:
        self._tokens, self._length, self._seed = tokens, length, seed
        self._count = (len(tokens) - 1) // length
        if self._count < 1:
            raise SetupError(
                f"{source} has {len(tokens)} tokens, but one sequence needs {length + 1}. "
                "Use a longer text or a smaller --seq-len."
            )

    def batch(self, seen: int, size: int, rank: int = 0, ranks: int = 1) -> dict[str, Array]:
        """Return one rank's share of the batch of `size` sequences that follows `seen` others."""
        visits = np.array_split(np.arange(seen, seen + size), ranks)[rank]
        windows = [self._shuffled(*divmod(visit, self._count)) for visit in visits.tolist()]
        positions = np.array(windows)[:, None] * self._length + np.arange(self._length + 1)
        rows = np.asarray(self._tokens[positions], np.int64)
        return {"tokens": rows[:, :-1], "targets": rows[:, 1:]}

    def _shuffled(self, epoch: int, index: int) -> int:
        """Return the window that comes at place `index` in the epoch's order.

        A Feistel permutation computes it, since a table of a large corpus's windows would be large.
        """
        half = 1 << (self._count.bit_length() + 1) // 2
        while True:
            left, right = divmod(index, half)
            for number in range(_SHUFFLE_ROUNDS):
                key = hashlib.blake2s(f"{self._seed} {epoch} {number} {right}".encode())
                left, right = right, (left + int.from_bytes(key.digest(), "little")) % half
            if (index := left * half + right) < self._count:
                return index


def evaluation_batches(
    tokens: Array, length: int, rank: int, ranks: int
) -> Iterator[dict[str, Array]]:
    """Yield one rank's windows, one to a batch.

    Over all ranks, they predict each token but the first exactly once. Padding evens out the
    batches' length and number, and its targets are ignored.
    """
    length = min(length, len(tokens) - 1)
    for first in range(0, len(tokens) - 1, length * ranks):
        window = np.asarray(tokens[first + rank * length :][: length + 1], np.int64)
        padding = 0, length - len(window[1:])
        yield {
            "tokens": np.pad(window[:-1], padding)[None],
            "targets": np.pad(window[1:], padding, constant_values=_IGNORED)[None],
        }
