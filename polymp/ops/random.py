"""Random tensors, which follow the seed, a checkpoint and recomputation as dropout does."""

from __future__ import annotations

import math
from typing import Any

from polymp.distributed.mesh import current_mesh
from polymp.errors import check_choice, check_number
from polymp.interfaces.types import FLOAT_DTYPES, Shape, Tensor
from polymp.native.arrays import dtype_name
from polymp.ops import elementwise, reductions, tensors
from polymp.ops._replaceable import replaceable
from polymp.registry import backend

_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 24}
_SELU_LIMIT = -1.7580993408473766


def rand(shape: Shape, dtype: Any = "float32") -> Tensor:
    """Return numbers that are uniform in [0, 1), on this rank's device.

    They come from the framework's own generator, so they differ between backends, unless a
    trainer has `same_dropout`.

    Raises:
        SetupError: `dtype` is not floating.

    Example:
        >>> keep = ops.rand([4, 1]) < 0.9
        >>> ops.dtype(keep), tuple(keep.shape)
        ('bool', (4, 1))
    """
    dtype = _checked_dtype(dtype)
    steps = 2.0 ** _SIGNIFICANT_BITS[dtype]  # rounding to nearest could give 1
    mesh = current_mesh()
    keyed = mesh.random.keyed
    noise = keyed.uniform(shape) if keyed else _rand(tuple(shape), mesh.device)
    return tensors.astype(elementwise.floor(noise * steps) / steps, dtype)


def randn(shape: Shape, dtype: Any = "float32") -> Tensor:
    """Return numbers from the standard normal distribution. Otherwise it is like `rand`."""
    mesh = current_mesh()
    noise = _box_muller(shape) if mesh.random.keyed else _randn(tuple(shape), mesh.device)
    return tensors.astype(noise, _checked_dtype(dtype))


def dropped(
    x: Tensor, p: float, training: bool = True, shape: Shape | None = None, **axes: int
) -> Tensor:
    """All dropout goes through this. The mask's `shape` is 1 along axes that are dropped whole.

    `axes` are as for `KeyedDropout.drop`.
    """
    check_number("p", p, 0, 1, bounds="[]")
    random, kernels = current_mesh().random, backend().kernels
    if not (training and p and random.drops):
        return x
    if p == 1:
        return x * 0
    if random.keyed:
        result: Tensor = random.keyed.drop(x, float(p), x.shape if shape is None else shape, **axes)
        return result
    if shape is None:
        return kernels.dropout(x, p)
    return x * kernels.dropout(tensors.filled_like(x, shape, 1), p)


def channel_shape(x: Tensor, spatial_dims: int) -> Shape:
    """The shape of a mask that drops the last `spatial_dims` axes whole."""
    return [n if axis < x.ndim - spatial_dims else 1 for axis, n in enumerate(x.shape)]


def alpha_dropped(x: Tensor, p: float, training: bool, by_channel: bool) -> Tensor:
    """Alpha dropout, which drops to SELU's lower limit and then restores mean and variance."""
    if not (training and 0 < p < 1 and current_mesh().random.drops):
        return dropped(x, p, training)
    shape = channel_shape(x, x.ndim - 2) if by_channel else None
    factor = math.sqrt((1 - p) / (1 + p * _SELU_LIMIT**2))
    return (dropped(x - _SELU_LIMIT, p, shape=shape) + _SELU_LIMIT) * factor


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
    return _box_muller(shape)


def _box_muller(shape: Shape) -> Tensor:
    radius = elementwise.sqrt(elementwise.log1p(-rand(shape)) * -2)
    return radius * elementwise.cos(rand(shape) * (2 * math.pi))
