"""Random tensors, which follow the seed, a checkpoint and recomputation as dropout does."""

from __future__ import annotations

import math
from typing import Any

from polymp.distributed.mesh import current_mesh
from polymp.errors import check_choice
from polymp.interfaces.types import FLOAT_DTYPES, Shape, Tensor
from polymp.native.arrays import dtype_name
from polymp.ops import elementwise, reductions, tensors
from polymp.ops._replaceable import replaceable
from polymp.registry import backend

_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 24}


def rand(shape: Shape, dtype: Any = "float32") -> Tensor:
    """Return numbers that are uniform in [0, 1), on this rank's device.

    They come from the framework's own generator, so they differ between backends.

    Raises:
        SetupError: `dtype` is not floating.

    Example:
        >>> keep = ops.rand([4, 1]) < 0.9
        >>> ops.dtype(keep), tuple(keep.shape)
        ('bool', (4, 1))
    """
    dtype = _checked_dtype(dtype)
    steps = 2.0 ** _SIGNIFICANT_BITS[dtype]  # rounding to nearest could give 1
    noise = elementwise.floor(_rand(tuple(shape), current_mesh().device) * steps)
    return tensors.astype(noise / steps, dtype)


def randn(shape: Shape, dtype: Any = "float32") -> Tensor:
    """Return numbers from the standard normal distribution. Otherwise it is like `rand`."""
    return tensors.astype(_randn(tuple(shape), current_mesh().device), _checked_dtype(dtype))


def _checked_dtype(dtype: Any) -> str:
    check_choice("dtype", dtype_name(dtype), FLOAT_DTYPES)
    return dtype_name(dtype)


@replaceable
def _rand(shape: Shape, device: str) -> Tensor:
    """Draw each of a float32's bits through dropout, a backend's one required random operator."""
    bits = _SIGNIFICANT_BITS["float32"]
    flips = backend().kernels.dropout(tensors.full([*shape, bits], 0.5), 0.5)
    worth = tensors.full([bits], 0.5) ** (tensors.arange(bits, "float32") + 1)
    return reductions.sum(flips * worth, -1)


@replaceable
def _randn(shape: Shape, device: str) -> Tensor:
    """The Box-Muller transform."""
    radius = elementwise.sqrt(elementwise.log1p(-rand(shape)) * -2)
    return radius * elementwise.cos(rand(shape) * (2 * math.pi))
