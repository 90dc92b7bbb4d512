"""Summarising a tensor in a few numbers, from which its distance to another can be estimated.

A sketch holds sums of all elements under random signs. It is linear, so the sketches of the parts
that ranks hold add up to that of the whole. Traces store the sums, so the signs must never change.
"""

from __future__ import annotations

import base64
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from polymp.interfaces.types import Array, Shape

SUMS = 32
_CHUNK_ELEMENTS = 2**20
# Masked logits would drown every other value, and padding has them under only some layouts.
_MASKED = -1e29


@dataclass(frozen=True)
class Sketch:
    """A tensor's `SUMS` sums under random signs, its sum of squares and its number of elements."""

    sums: Array
    squares: float
    count: int

    @staticmethod
    def of(values: Array, offset: Shape | None = None, salt: int = 0) -> Sketch:
        """Sketch a tensor, or the box of one that begins at `offset`.

        Sketches of different tensors that will be added up need different values of `salt`.
        """
        values = np.atleast_1d(values)
        first, *rest = offset or [0] * values.ndim
        rows = max(_CHUNK_ELEMENTS * len(values) // max(values.size, 1), 1)
        chunks = (
            _of_box(values[at : at + rows], [first + at, *rest], salt)
            for at in range(0, len(values), rows)
        )
        with np.errstate(invalid="ignore", over="ignore"):
            return sum(chunks, Sketch(np.zeros(SUMS), 0.0, 0))

    @staticmethod
    def scalar(value: float) -> Sketch:
        return Sketch.of(np.array([value]))

    def __add__(self, other: Sketch) -> Sketch:
        with np.errstate(invalid="ignore"):
            return Sketch(
                self.sums + other.sums, self.squares + other.squares, self.count + other.count
            )

    def scaled(self, factor: float) -> Sketch:
        return Sketch(self.sums * factor, self.squares * factor**2, self.count)

    @property
    def norm(self) -> float:
        return math.sqrt(self.squares)

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / max(self.count, 1))

    def distance(self, other: Sketch) -> float:
        """Estimate the Euclidean norm of the difference between the two tensors."""
        with np.errstate(invalid="ignore", over="ignore"):
            return float(np.sqrt(np.mean((self.sums - other.sums) ** 2)))

    def encoded(self) -> list[Any]:
        text = base64.b64encode(self.sums.astype("<f8").tobytes()).decode()
        return [self.count, self.squares if math.isfinite(self.squares) else None, text]

    @staticmethod
    def decoded(fields: list[Any]) -> Sketch:
        count, squares, text = fields
        sums = np.frombuffer(base64.b64decode(text), "<f8").reshape(SUMS)
        return Sketch(sums, math.nan if squares is None else abs(float(squares)), abs(int(count)))


def _of_box(values: Array, offset: list[int], salt: int) -> Sketch:
    wide = np.array(values, np.float64, order="C")
    masked = wide < _MASKED
    wide[masked] = 0
    signs = [
        _signs(salt, axis, *span) for axis, span in enumerate(zip(offset, wide.shape, strict=True))
    ]
    sums = wide @ signs.pop()
    while signs:
        sums = (sums * signs.pop()).sum(-2)
    return Sketch(sums, float(np.vdot(wide, wide)), wide.size - int(masked.sum()))


@functools.lru_cache(maxsize=64)
def _signs(salt: int, axis: int, start: int, length: int) -> Array:
    """Return a row of `SUMS` signs for each index of an axis, from its SplitMix64 hash."""
    stream = np.uint64((salt << 6 | axis) << 32 & 2**64 - 1)
    x = (np.arange(start + 1, start + length + 1, dtype=np.uint64) + stream) * np.uint64(
        0x9E3779B97F4A7C15
    )
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ x >> np.uint64(shift)) * np.uint64(factor)
    bits = (x ^ x >> np.uint64(31))[:, None] >> np.arange(SUMS, dtype=np.uint64) & np.uint64(1)
    return np.asarray(bits, np.float64) * 2 - 1
