"""Cutting a corpus into batches for next-token prediction."""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from polymp.data.chats import IGNORED
from polymp.data.corpus import Corpus
from polymp.data.packing import Row, RowShape, balanced, packed, rounded_up
from polymp.engine.batches import MicroBatches
from polymp.errors import SetupError
from polymp.interfaces.types import Array

Batch: TypeAlias = dict[str, Array] | MicroBatches

_SHUFFLE_ROUNDS = 6
# A graph's rows get the lengths that hold these shares of a sample of batches. Each length costs a
# compile, and memory that is never freed.
_GRAPH_QUANTILES = 0.5, 0.9, 1.0
_SAMPLE_BATCHES = 256
_GROWTH = 1.25  # for a batch that is larger than any in the sample


@dataclass(frozen=True)
class Batching:
    """How many sequences a batch has, and how they are shared out."""

    size: int
    rank: int = 0
    ranks: int = 1
    micro_batch: int | None = None
    for_graph: bool = False
    """Whether all ranks and passes need one shape, and that from a small set."""


class Sequences(ABC):
    """A corpus as numbered sequences. A batch has one in each row, padded with ignored targets."""

    count: int
    longest: int

    @abstractmethod
    def _sequence(self, index: int) -> Array:
        """A (token, target) for each position."""

    def batch(self, indices: Sequence[int], batching: Batching) -> Batch:
        """Return one rank's share of these sequences."""
        places = np.array_split(np.arange(batching.size), batching.ranks)[batching.rank]
        shape = len(places), self.longest
        tokens, targets = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64)
        for row, place in enumerate(places[places < len(indices)]):
            pairs = self._sequence(indices[place])
            tokens[row, : len(pairs)], targets[row, : len(pairs)] = pairs.T
        return {"tokens": tokens, "targets": targets}

    def tokens(self, indices: Sequence[int]) -> int:
        """How many tokens these sequences have, without padding."""
        return sum(len(self._sequence(index)) for index in indices)

    def training_order(self, seed: int, seen: int, size: int) -> list[int]:
        """Return the `size` sequences that follow `seen` others.

        Each epoch has every sequence once, in an order that the seed sets.
        """
        visits = (divmod(visit, self.count) for visit in range(seen, seen + size))
        return [_shuffled(f"{seed} {epoch}", index, self.count) for epoch, index in visits]

    def evaluation_batches(self, batching: Batching) -> Iterator[Batch]:
        """Yield one rank's shares of batches that have each sequence once."""
        for first in range(0, self.count, batching.size):
            yield self.batch(range(self.count)[first : first + batching.size], batching)


class Windows(Sequences):
    """A text in windows of `length` tokens. Over all, each token but the first is a target once."""

    def __init__(self, tokens: Array, length: int) -> None:
        self._tokens, self.longest = tokens, length
        self.count = math.ceil((len(tokens) - 1) / length)

    def _sequence(self, index: int) -> Array:
        window = self._tokens[index * self.longest :][: self.longest + 1]
        return np.stack([window[:-1], window[1:]], 1)


class Chats(Sequences):
    """Chats, in rows whose length is a multiple of `multiple`."""

    def __init__(self, rows: Array, bounds: Array, multiple: int) -> None:
        self._rows, self._bounds, self.count = rows, bounds, len(bounds) - 1
        self._multiple = math.lcm(8, multiple)  # a card multiplies other sizes more slowly
        self.longest = rounded_up(np.diff(bounds).max(), self._multiple)

    def _sequence(self, index: int) -> Array:
        return self._rows[self._bounds[index] : self._bounds[index + 1]]


class PackedChats(Chats):
    """Chats, packed into one row for each pass.

    A graph masks a whole row's attention scores, so it gets several shorter rows instead.
    """

    def __init__(self, rows: Array, bounds: Array, multiple: int) -> None:
        super().__init__(rows, bounds, multiple)
        self._graph_shapes: dict[Batching, tuple[int, list[RowShape]]] = {}

    def batch(self, indices: Sequence[int], batching: Batching) -> MicroBatches:
        by_rank = self._passes(indices, batching)
        own = by_rank[batching.rank]
        if not batching.for_graph:
            return MicroBatches(packed([row], RowShape.of([row], self._multiple)) for row in own)
        if batching not in self._graph_shapes:
            self._graph_shapes[batching] = self._choose_graph_shapes(batching)
        rows, shapes = self._graph_shapes[batching]
        needed = self._needed(by_rank, rows)
        while needed.tokens > shapes[-1].tokens or needed.targets > shapes[-1].targets:
            sizes = shapes[-1].tokens, shapes[-1].targets
            tokens, targets = (rounded_up(size * _GROWTH, self._multiple) for size in sizes)
            shapes.append(RowShape(tokens, targets, shapes[-1].chats))
        shape = next(s for s in shapes if s.tokens >= needed.tokens and s.targets >= needed.targets)
        return MicroBatches(packed(balanced(chats, rows), shape) for chats in own)

    def _passes(self, indices: Sequence[int], batching: Batching) -> list[list[Row]]:
        """The chats of each rank's passes."""
        limit = batching.micro_batch or batching.size
        passes = math.ceil(batching.size / batching.ranks / limit)
        shares = balanced(list(map(self._sequence, indices)), batching.ranks, passes * limit)
        return [balanced(share, passes, limit) for share in shares]

    def _needed(self, by_rank: list[list[Row]], rows: int) -> RowShape:
        every = [row for passes in by_rank for chats in passes for row in balanced(chats, rows)]
        return RowShape.of(every, self._multiple)

    def _choose_graph_shapes(self, batching: Batching) -> tuple[int, list[RowShape]]:
        """The rows of a pass, and their few shapes. Every rank finds the same."""
        drawn = np.random.default_rng(0).integers(self.count, size=(_SAMPLE_BATCHES, batching.size))
        sample = [self._passes(indices, batching) for indices in drawn.tolist()]
        lengths = [[*map(len, chats)] for b in sample for passes in b for chats in passes if chats]
        # As many rows as a pass's longest chat would fill, so that it seldom decides their length.
        rows = sum(map(sum, lengths)) // sum(map(max, lengths))
        needs = sorted(
            (each.tokens, each.targets) for each in (self._needed(b, rows) for b in sample)
        )
        enough = np.maximum.accumulate(needs).tolist()
        most_chats = batching.micro_batch or batching.size
        chosen = (enough[math.ceil(share * len(needs)) - 1] for share in _GRAPH_QUANTILES)
        return rows, [RowShape(tokens, targets, most_chats) for tokens, targets in chosen]


def for_training(corpus: Corpus, length: int, multiple: int = 1, packs: bool = True) -> Sequences:
    """Return chats, or a text's whole windows. Sequence parallel needs a `multiple` of lengths."""
    if corpus.bounds is not None:
        return (PackedChats if packs else Chats)(corpus.tokens, corpus.bounds, multiple)
    if not (count := (corpus.count - 1) // length):
        raise SetupError(
            f"{corpus.name} has {corpus.count} tokens, but one sequence needs {length + 1}. "
            "Use a longer text or a smaller --seq-len."
        )
    return Windows(corpus.tokens[: count * length + 1], length)


def for_evaluation(corpus: Corpus, length: int, multiple: int = 1, packs: bool = True) -> Sequences:
    """Return chats, or windows that cover all of a text."""
    if corpus.bounds is not None:
        return (PackedChats if packs else Chats)(corpus.tokens, corpus.bounds, multiple)
    if corpus.count < 2:
        raise SetupError(f"{corpus.name} has {corpus.count} tokens; a loss needs at least 2.")
    return Windows(corpus.tokens, min(length, rounded_up(corpus.count - 1, multiple)))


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
