"""Random numbers that depend on their count alone, so that a model and its port get the same.

A seed would not do. The port may draw with another operator or into another memory layout, and it
leaves out the draws that nothing uses.
"""

from __future__ import annotations

import numpy as np

from polymp.interfaces.types import Array
from polymp.numerics import keyed


def uniform(count: int) -> Array:
    """They have the 24 bits that `ops.rand` keeps."""
    found: Array = np.floor(keyed.uniform([count], count) * 2**24) / 2**24
    return found.astype(np.float32)


def normal(count: int) -> Array:
    radius, turn = keyed.uniform([2, count], count)
    found: Array = np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * turn)
    return found.astype(np.float32)
