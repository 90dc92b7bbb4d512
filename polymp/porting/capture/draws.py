"""Random numbers that depend on their count alone, so that a model and its port get the same.

A seed would not do. The port may draw with another operator or into another memory layout, and it
leaves out the draws that nothing uses.
"""

from __future__ import annotations

import numpy as np

from polymp.interfaces.types import Array


def uniform(count: int) -> Array:
    return np.random.default_rng(count).random(count, np.float32)


def normal(count: int) -> Array:
    return np.random.default_rng(count).standard_normal(count, np.float32)
