"""Summarising a tensor in a few numbers, from which its distance to another can be estimated.

A sketch holds sums of all elements under random signs. It is linear, so the sketches of the parts
that ranks hold add up to that of the whole. Traces store sketches, so the signs and the places of
the samples must never change.
"""

from __future__ import annotations

import base64
import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polymp.interfaces.types import Array, Shape

SUMS, SAMPLES = 32, 16
# Multiples of the golden ratio spread evenly, and fall in step with no row length.
_SAMPLE_PLACES = np.arange(1, SAMPLES + 1) * (math.sqrt(5) - 1) / 2 % 1
_CHUNK_ELEMENTS = 2**20
# Masked logits would drown every other value, and padding has them under only some layouts.
_MASKED = -1e29


@dataclass(frozen=True)
class Sketch:
    """A tensor's `SUMS` sums under random signs, its sum of squares and its number of elements."""

    sums: Array
    squares: float
    count: int
    zeros: int
    """How many elements are zero."""
    samples: Array
    """The elements at `SAMPLES` places that the shape decides. They are NaN in format 1."""

    @staticmethod
    def of(
        values: Array, offset: Shape | None = None, salt: int = 0, whole: Shape | None = None
    ) -> Sketch:
        """Sketch a tensor, or the box that begins at `offset` in one of the shape `whole`.

        Sketches of different tensors that will be added up need different values of `salt`.
        """
        values = np.atleast_1d(values)
        first, *rest = offset or [0] * values.ndim
        rows = max(_CHUNK_ELEMENTS * len(values) // max(values.size, 1), 1)
        chunks = (
            _of_box(values[at : at + rows], [first + at, *rest], salt, whole or values.shape)
            for at in range(0, len(values) if values.size else 0, rows)
        )
        with np.errstate(invalid="ignore", over="ignore"):
            return sum(chunks, Sketch(np.zeros(SUMS), 0.0, 0, 0, np.zeros(SAMPLES)))

    @staticmethod
    def scalar(value: float) -> Sketch:
        return Sketch.of(np.array([value]))

    def __add__(self, other: Sketch) -> Sketch:
        with np.errstate(invalid="ignore"):
            return Sketch(
                self.sums + other.sums,
                self.squares + other.squares,
                self.count + other.count,
                self.zeros + other.zeros,
                self.samples + other.samples,
            )

    def scaled(self, factor: float) -> Sketch:
        with np.errstate(invalid="ignore"):
            sums, samples = self.sums * factor, self.samples * factor
        return replace(self, sums=sums, squares=self.squares * factor**2, samples=samples)

    def zeroed(self) -> Sketch:
        """Return the sketch of as many zeros."""
        return Sketch(np.zeros(SUMS), 0.0, self.count, self.count, np.zeros(SAMPLES))

    @property
    def norm(self) -> float:
        return math.sqrt(self.squares)

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / max(self.count, 1))

    def distance(self, other: Sketch) -> float:
        """Estimate the Euclidean norm of the difference between the two tensors."""
        with np.errstate(invalid="ignore", over="ignore"):
            return norm_of(self.sums - other.sums)

    def error(self, other: Sketch, floor: float = 0.0, by_size: bool = False) -> float:
        """Estimate the relative error between the two tensors.

        `floor` is the least root mean square that the error is relative to. `by_size` compares only
        the root mean squares, for tensors whose elements are arranged differently.
        """
        finite = math.isfinite(self.squares), math.isfinite(other.squares)
        if not all(finite):
            return math.inf if any(finite) else 0.0
        size = max(self.rms, other.rms, floor if math.isfinite(floor) else 0.0)
        if not size:
            return 0.0
        if by_size:
            return abs(self.rms - other.rms) / size
        return self.distance(other) / (size * math.sqrt(max(self.count, other.count, 1)))

    def encoded(self, brief: bool = False) -> list[Any]:
        """The `brief` form has the sums in float32, and neither zeros nor samples."""
        squares = self.squares if math.isfinite(self.squares) else None
        rest = () if brief else (self.zeros, _text(self.samples, "<f4"))
        return [self.count, squares, _text(self.sums, "<f4" if brief else "<f8"), *rest]

    @staticmethod
    def decoded(fields: list[Any]) -> Sketch:
        """Invert `encoded`. Format 1 has only the first three fields, as the brief form does."""
        count, squares, sums, *rest = fields
        zeros, samples = rest or (0, _text(np.full(SAMPLES, np.nan), "<f4"))
        return Sketch(
            _numbers(sums, SUMS),
            math.nan if squares is None else abs(float(squares)),
            abs(int(count)),
            abs(int(zeros)),
            _numbers(samples, SAMPLES),
        )


def norm_of(sums: Array) -> float:
    """Estimate the Euclidean norm of the tensor that has these sums."""
    with np.errstate(invalid="ignore", over="ignore"):
        return math.sqrt(sums @ sums / len(sums))


def _text(numbers: Array, dtype: str) -> str:
    with np.errstate(over="ignore"):
        return base64.b64encode(numbers.astype(dtype).tobytes()).decode()


def _numbers(text: str, count: int) -> Array:
    data = base64.b64decode(text)
    dtype = "<f4" if len(data) == 4 * count else "<f8"
    return np.frombuffer(data, dtype).reshape(count).astype(np.float64)


def _of_box(values: Array, offset: list[int], salt: int, whole: Shape) -> Sketch:
    wide = np.array(values, np.float64, order="C")
    zeros, masked = wide.size - int(np.count_nonzero(wide)), wide < _MASKED
    wide[masked] = 0
    signs = [
        _signs(salt, axis, *span) for axis, span in enumerate(zip(offset, wide.shape, strict=True))
    ]
    sums = wide @ signs.pop()
    while signs:
        sums = (sums * signs.pop()).sum(-2)
    count = wide.size - int(masked.sum())
    return Sketch(sums, float(np.vdot(wide, wide)), count, zeros, _samples(wide, offset, whole))


def _samples(box: Array, offset: list[int], whole: Shape) -> Array:
    """Return the whole tensor's samples, with zero for those outside this box."""
    flat = (_SAMPLE_PLACES * math.prod(whole)).astype(np.int64)
    places = np.transpose(np.unravel_index(flat, tuple(whole))) - offset
    inside = ((places >= 0) & (places < box.shape)).all(axis=1)
    samples = np.zeros(SAMPLES)
    samples[inside] = box[tuple(places[inside].T)]
    return samples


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
