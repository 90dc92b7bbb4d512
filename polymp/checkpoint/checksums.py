"""A checksum of a tensor that ranks can add up from their boxes, however it was cut."""

from __future__ import annotations

import math

import numpy as np

from polymp.interfaces.types import Array, Shape

MODULUS = 2**64
_CHUNK = 2**17


def of_box(offset: Shape, values: Array) -> int:
    """A box's term in its tensor's checksum, which is the sum of the terms modulo `MODULUS`.

    Each element's bits are multiplied by an odd number for its index along each dimension, so a
    change of one element always shows. A half-precision value counts as the equal float32.
    """
    if not values.ndim:
        offset, values = [0], values.reshape(1)
    factors = [
        _factors(dim, start, size)
        for dim, (start, size) in enumerate(zip(offset, values.shape, strict=True))
    ]
    rows, total = max(_CHUNK // max(math.prod(values.shape[1:]), 1), 1), 0
    for first in range(0, len(values), rows):
        terms = _bits(values[first : first + rows])
        for factor in (*factors[:0:-1], factors[0][first : first + rows]):
            terms = terms @ factor
        total += int(terms)
    return total % MODULUS


def _bits(values: Array) -> Array:
    is_exact = values.dtype.kind in "biu"
    return (values if is_exact else values.astype(np.float32).view(np.uint32)).astype(np.uint64)


def _factors(dim: int, start: int, size: int) -> Array:
    """Odd numbers that look random, by SplitMix64. They are part of the format."""
    mixed = np.arange(start, start + size, dtype=np.uint64) + np.uint64((dim + 1) << 48)
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(multiplier)
    odd: Array = (mixed ^ (mixed >> np.uint64(31))) | np.uint64(1)
    return odd
