"""Packing chats one after the other into rows, so that almost nothing is padding."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from polymp.data.chats import IGNORED
from polymp.interfaces.types import Array

Row: TypeAlias = list[Array]
"""Chats, each with a (token, target) for every position."""


@dataclass(frozen=True)
class RowShape:
    """How much each row of a micro-batch has room for."""

    tokens: int
    targets: int
    chats: int

    @staticmethod
    def of(rows: Sequence[Row], multiple: int) -> RowShape:
        """The smallest that holds these rows."""
        tokens = max(sum(map(len, row)) for row in rows)
        targets = max(sum(int((chat[:, 1] != IGNORED).sum()) for chat in row) for row in rows)
        tokens, targets = (rounded_up(max(size, 1), multiple) for size in (tokens, targets))
        return RowShape(tokens, targets, max(1, *map(len, rows)))


def packed(rows: Sequence[Row], shape: RowShape) -> dict[str, Array]:
    """Return a batch for `next_token_loss`."""
    batch = {
        "tokens": np.zeros((len(rows), shape.tokens), np.int64),
        "starts": np.zeros((len(rows), shape.chats), np.int64),
        "keep": np.zeros((len(rows), shape.targets), np.int64),
        "targets": np.full((len(rows), shape.targets), IGNORED, np.int64),
    }
    for number, row in enumerate(rows):
        if row:
            tokens, targets = np.concatenate(row).T
            starts, keep = np.cumsum([0, *map(len, row[:-1])]), np.flatnonzero(targets != IGNORED)
            for padded, values in zip(
                batch.values(), (tokens, starts, keep, targets[keep]), strict=True
            ):
                padded[number, : len(values)] = values
    return batch


def balanced(chats: Row, parts: int, limit: int | None = None) -> list[Row]:
    """Share chats out into parts with about equally many tokens, and at most `limit` chats."""
    shares: list[Row] = [[] for _ in range(parts)]
    lightest = [(0, number) for number in range(parts)]
    for chat in sorted(chats, key=len, reverse=True):
        tokens, number = heapq.heappop(lightest)
        shares[number].append(chat)
        if len(shares[number]) != limit:
            heapq.heappush(lightest, (tokens + len(chat), number))
    return shares


def rounded_up(length: float, multiple: int) -> int:
    return math.ceil(length / multiple) * multiple
