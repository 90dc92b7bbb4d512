"""Initial weights: PyTorch's distributions, drawn in NumPy so that every backend gets the same."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from polymp.arrays import dtype_name, tensor
from polymp.errors import check_choice
from polymp.interfaces.types import FLOAT_DTYPES, Array, Shape, Tensor
from polymp.parallel.mesh import current_mesh
from polymp.registry import backend


def uniform(shape: Shape, fan_in: int) -> Array:
    values = current_mesh().random.next_weights().random(tuple(shape), np.float32)
    values -= 0.5
    values *= 2 / math.sqrt(fan_in)
    return values


def normal(shape: Shape, std: float = 1.0) -> Array:
    values = current_mesh().random.next_weights().standard_normal(tuple(shape), np.float32)
    values *= std
    return values


def parameter(values: Array, dtype: Any = None, device: str | None = None) -> Tensor:
    name = dtype_name(dtype or "float32")
    check_choice("dtype", name, FLOAT_DTYPES)
    return backend().tensors.parameter(tensor(values, name, device))
