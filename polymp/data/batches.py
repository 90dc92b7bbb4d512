"""Cutting a corpus into batches for next-token prediction, with one sequence to a row."""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from polymp.data.chats import IGNORED
from polymp.data.corpus import Corpus
from polymp.errors import SetupError
from polymp.interfaces.types import Array

Batch: TypeAlias = dict[str, Array]

_SHUFFLE_ROUNDS = 6
# A graph is compiled for each length, so batches of chats are padded to one of only this many.
_CHAT_LENGTHS = 4


class Sequences(ABC):
    """A corpus as numbered sequences. Padding evens them out, and its targets are ignored."""

    count: int
    longest: int
    """The length of the longest batch."""

    @abstractmethod
    def _row(self, index: int) -> tuple[Array, Array]:
        """One sequence's tokens and targets."""

    def _padded_length(self, indices: Sequence[int]) -> int:
        return self.longest

    def _evaluation_order(self) -> Array | range:
        return range(self.count)

    def training_batch(
        self, seed: int, seen: int, size: int, rank: int = 0, ranks: int = 1
    ) -> Batch:
        """Return one rank's share of the batch of `size` sequences that follows `seen` others.

        Each epoch has every sequence once, in an order that the seed sets.
        """
        visits = (divmod(visit, self.count) for visit in range(seen, seen + size))
        indices = [_shuffled(f"{seed} {epoch}", index, self.count) for epoch, index in visits]
        return self._batch(indices, size, rank, ranks)

    def evaluation_batches(self, size: int, rank: int = 0, ranks: int = 1) -> Iterator[Batch]:
        """Yield one rank's shares of batches of `size` rows, which have each sequence once."""
        order = self._evaluation_order()
        for first in range(0, self.count, size):
            yield self._batch(list(order[first : first + size]), size, rank, ranks)

    def _batch(self, indices: Sequence[int], size: int, rank: int, ranks: int) -> Batch:
        places = np.array_split(np.arange(size), ranks)[rank]
        shape = len(places), self._padded_length(indices)
        batch = {"tokens": np.zeros(shape, np.int64), "targets": np.full(shape, IGNORED, np.int64)}
        for row, place in enumerate(places[places < len(indices)]):
            for padded, values in zip(batch.values(), self._row(indices[place]), strict=True):
                padded[row, : len(values)] = values
        return batch


class Windows(Sequences):
    """A text in windows of `length` tokens. Over all, each token but the first is a target once."""

    def __init__(self, tokens: Array, length: int) -> None:
        self._tokens, self.longest = tokens, length
        self.count = math.ceil((len(tokens) - 1) / length)

    def _row(self, index: int) -> tuple[Array, Array]:
        window = self._tokens[index * self.longest :][: self.longest + 1]
        return window[:-1], window[1:]


class Chats(Sequences):
    """One chat to a row, so that none sees another. Lengths are multiples of `multiple`."""

    def __init__(self, rows: Array, bounds: Array, multiple: int) -> None:
        self._rows, self._bounds, self.count = rows, bounds, len(bounds) - 1
        self._sizes, step = np.diff(bounds), math.lcm(8, multiple)
        halvings = (self._sizes.max() / 2**times for times in range(_CHAT_LENGTHS))
        self._lengths = [_rounded_up(length, step) for length in halvings]
        self.longest = self._lengths[0]

    def _row(self, index: int) -> tuple[Array, Array]:
        tokens, targets = self._rows[self._bounds[index] : self._bounds[index + 1]].T
        return tokens, targets

    def _padded_length(self, indices: Sequence[int]) -> int:
        needed = self._sizes[list(indices)].max()
        return min(length for length in self._lengths if length >= needed)

    def _evaluation_order(self) -> Array:
        return np.argsort(self._sizes, kind="stable")  # so that little is padding


def for_training(corpus: Corpus, length: int, multiple: int = 1) -> Sequences:
    """Return chats, or a text's whole windows. Sequence parallel needs a `multiple` of lengths."""
    if corpus.bounds is not None:
        return Chats(corpus.tokens, corpus.bounds, multiple)
    if not (count := (corpus.count - 1) // length):
        raise SetupError(
            f"{corpus.name} has {corpus.count} tokens, but one sequence needs {length + 1}. "
            "Use a longer text or a smaller --seq-len."
        )
    return Windows(corpus.tokens[: count * length + 1], length)


def for_evaluation(corpus: Corpus, length: int, multiple: int = 1) -> Sequences:
    """Return chats, or windows that cover all of a text."""
    if corpus.bounds is not None:
        return Chats(corpus.tokens, corpus.bounds, multiple)
    if corpus.count < 2:
        raise SetupError(f"{corpus.name} has {corpus.count} tokens; a loss needs at least 2.")
    return Windows(corpus.tokens, min(length, _rounded_up(corpus.count - 1, multiple)))


def _rounded_up(length: float, multiple: int) -> int:
    return math.ceil(length / multiple) * multiple


def _shuffled(key: str, index: int, count: int) -> int:
    """Return the number at place `index` of the permutation of `range(count)` that `key` picks.

    A Feistel network computes it, since a table of a large corpus's windows would be large.
    """
    half = 1 << (count.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, half)
        for number in range(_SHUFFLE_ROUNDS):
            hashed = hashlib.blake2s(f"{key} {number} {right}".encode())
            left, right = right, (left + int.from_bytes(hashed.digest(), "little")) % half
        if (index := left * half + right) < count:
            return index
