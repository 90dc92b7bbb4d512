"""The keyed generator: random numbers that are a function of a key and a place, with no state.

It takes only sums, products and `floor` in float64, which NumPy and every framework round alike, on
any device and in a graph. Stored traces and resumed runs rely on the numbers, so they never change.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from polymp.interfaces.types import Array, Shape

_GOLDEN = (math.sqrt(5) - 1) / 2
_SPREAD = 2.0**13


def key(*numbers: int) -> float:
    """Hash any integers to a number in [0, 1)."""
    text = " ".join(str(int(number)) for number in numbers)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6], "big") / 2**48


def uniform(shape: Shape, *numbers: int) -> Array:
    """Return the float64 numbers in [0, 1) that the key of `numbers` gives, in row-major order."""
    places = np.arange(math.prod(shape), dtype=np.float64)
    return np.reshape(noise(key(*numbers), places, np.floor), shape)


def noise(keys: Any, places: Any, floor: Callable[[Any], Any]) -> Any:
    """Return a number in [0, 1) for each key and whole-numbered place, which broadcast together.

    They are float64 arrays or tensors. A Weyl sequence spreads the places, and the middle-square
    method scrambles them, before and after the key is added.
    """

    def fraction(x: Any) -> Any:
        return x - floor(x)

    spread = (fraction(places * _GOLDEN) + 1) * _SPREAD
    start = fraction(spread * spread) * _SPREAD + (fraction(keys) + 1) * _SPREAD
    return fraction(fraction(start * start) * spread)
