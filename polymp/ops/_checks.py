"""Argument handling that the operators share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from polymp.errors import SetupError, check_integer
from polymp.interfaces.types import Tensor

Dims: TypeAlias = int | Sequence[int] | None
Size: TypeAlias = int | Sequence[int]
"""One integer for every spatial dimension, or one for each."""


def shape_of(x: Tensor) -> tuple[int, ...]:
    return tuple(x.shape)


def resized(x: Tensor, dim: int, *sizes: int) -> tuple[int, ...]:
    """Return the shape of `x`, with `sizes` in the place of dimension `dim`."""
    return (*shape_of(x)[:dim], *sizes, *shape_of(x)[dim + 1 :])


def common_shape(operator: str, *shapes: Sequence[int]) -> tuple[int, ...]:
    """Return the shape that all of `shapes` broadcast to."""
    try:
        return np.broadcast_shapes(*map(tuple, shapes))
    except ValueError:
        listed = " and ".join(str(tuple(shape)) for shape in shapes)
        raise SetupError(f"{operator} cannot broadcast the shapes {listed}.") from None


def checked_dim(x: Tensor, dim: int, extra: int = 0) -> int:
    """Return `dim` as a non-negative index, and refuse one that `x` does not have.

    `extra` is the number of dimensions that are about to be added.
    """
    count = x.ndim + extra
    if not -count <= dim < count:
        raise SetupError(f"dim is {dim}, which a tensor of shape {shape_of(x)} does not have.")
    return dim % count


def checked_dims(x: Tensor, dim: Dims) -> list[int]:
    """Return the dimensions to reduce over, in ascending order. None or [] means all of them."""
    given = [] if dim is None else dim if isinstance(dim, Sequence) else [dim]
    dims = sorted(checked_dim(x, each) for each in given)
    if len(set(dims)) < len(dims):
        raise SetupError(f"dim is {dim}, which names a dimension of {shape_of(x)} twice.")
    return dims or list(range(x.ndim))


def per_dim(setting: str, value: Size, count: int, minimum: int = 1) -> tuple[int, ...]:
    """Return a setting for each of `count` spatial dimensions, given once for all or for each."""
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, count):
        raise SetupError(f"{setting} is {value!r}; it must be one integer, or a list of {count}.")
    for each in values:
        check_integer(setting, each, minimum)
    return values * (count // len(values))
