"""Running sums and products."""

from __future__ import annotations

import operator
from collections.abc import Callable

from polymp.interfaces.types import Tensor
from polymp.ops._checks import checked_dim
from polymp.ops._promotion import accumulable
from polymp.ops._replaceable import replaceable
from polymp.ops.tensors import cat, narrow, split


def cumsum(x: Tensor, dim: int) -> Tensor:
    """Return the running sum along `dim`, in at least float32, or as int64 for other tensors.

    Example:
        >>> polymp.to_numpy(ops.cumsum(polymp.tensor([True, False, True]), 0)).tolist()
        [1, 1, 2]
    """
    return _cumsum(accumulable(x), checked_dim(x, dim)) if x.ndim else accumulable(x)


def cumprod(x: Tensor, dim: int) -> Tensor:
    """Return the running product along `dim`, with the dtype that `cumsum` gives."""
    return _cumprod(accumulable(x), checked_dim(x, dim)) if x.ndim else accumulable(x)


@replaceable
def _cumsum(x: Tensor, dim: int) -> Tensor:
    return _scan(operator.add, x, dim)


@replaceable
def _cumprod(x: Tensor, dim: int) -> Tensor:
    return _scan(operator.mul, x, dim)


def _scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """Each round doubles the number of entries that an entry has taken in."""
    size, reach = x.shape[dim], 1
    while reach < size:
        finished, rest = split(x, [reach, size - reach], dim)
        x = cat([finished, combine(rest, narrow(x, dim, 0, size - reach))], dim)
        reach *= 2
    return x
