"""Reductions over any set of dimensions."""

from __future__ import annotations

import math

from polymp.errors import SetupError
from polymp.interfaces.kernels import Reduction
from polymp.interfaces.types import Tensor
from polymp.numerics.policy import upcast
from polymp.ops import elementwise, tensors
from polymp.ops._checks import Dims, checked_dims, shape_of
from polymp.ops._promotion import accumulable, as_floating, cast_like, widened
from polymp.ops._replaceable import replaceable
from polymp.ops.logic import logical_not, where
from polymp.registry import backend


def sum(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return the sum over the given dimensions, or over all of them.

    Args:
        x: Any tensor. Half precision is summed as float32, and booleans and integers as int64.
        dim: One dimension, several, or None for all.
        keepdim: Keep each reduced dimension, with size 1.

    Raises:
        SetupError: `x` has no dimension `dim`.

    Example:
        >>> mask = polymp.tensor([[True, False, True], [False, False, True]])
        >>> polymp.to_numpy(ops.sum(mask, dim=1, keepdim=True)).tolist()
        [[2], [1]]
    """
    return _reduce("sum", accumulable(x), dim, keepdim)


def mean(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return the mean over the given dimensions, or over all of them.

    Args:
        x: Any tensor. Half precision, booleans and integers are averaged as float32.
        dim: One dimension, several, or None for all.
        keepdim: Keep each reduced dimension, with size 1.

    Raises:
        SetupError: `x` has no dimension `dim`.

    Example:
        >>> polymp.to_numpy(ops.mean(ops.arange(4))).item()
        1.5
    """
    return _reduce("mean", upcast(as_floating(x)), dim, keepdim)


def amax(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return the largest values over the given dimensions, or over all of them.

    Args:
        x: The tensor to reduce.
        dim: One dimension, several, or None for all.
        keepdim: Keep each reduced dimension, with size 1.

    Raises:
        SetupError: `x` has no dimension `dim`.
    """
    return _checked_extreme("amax", x, dim, keepdim)


def amin(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return the smallest values over the given dimensions, or over all of them.

    Args:
        x: The tensor to reduce.
        dim: One dimension, several, or None for all.
        keepdim: Keep each reduced dimension, with size 1.

    Raises:
        SetupError: `x` has no dimension `dim`.
    """
    return _checked_extreme("amin", x, dim, keepdim)


def any(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Tell whether any element is not zero, with `dim` and `keepdim` as for `sum`."""
    return sum(tensors.astype(x, "bool"), dim, keepdim) != 0


def all(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Tell whether no element is zero, with `dim` and `keepdim` as for `sum`."""
    return sum(logical_not(x), dim, keepdim) == 0


def prod(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return the product, with the arguments and the result's dtype as for `sum`."""
    x = accumulable(x)
    for each in reversed(checked_dims(x, dim) if x.ndim else []):
        x = _prod(x, each) if keepdim else tensors.squeeze(_prod(x, each), each)
    return x


def var(x: Tensor, dim: Dims = None, *, correction: float = 1, keepdim: bool = False) -> Tensor:
    """Return the variance, in at least float32. Its divisor is the count less `correction`."""
    x = upcast(as_floating(x))
    count = math.prod(x.shape[each] for each in checked_dims(x, dim)) if x.ndim else 1
    squares = sum(elementwise.square(x - mean(x, dim, keepdim=True)), dim, keepdim)
    return squares * (1 / (count - correction) if count > correction else math.inf)


def std(x: Tensor, dim: Dims = None, *, correction: float = 1, keepdim: bool = False) -> Tensor:
    """Return the standard deviation, which is the square root of `var`."""
    return _root(var(x, dim, correction=correction, keepdim=keepdim), 2)


def vector_norm(x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return the norm of order `ord`, in at least float32, as `torch.linalg.vector_norm` does."""
    x = upcast(as_floating(x))
    if ord == 0:
        return cast_like(sum(x != 0, dim, keepdim), x)
    if math.isinf(ord):
        return (amax if ord > 0 else amin)(elementwise.abs(x), dim, keepdim)
    powers = elementwise.square(x) if ord == 2 else elementwise.abs(x) ** ord
    return _root(sum(powers, dim, keepdim), ord)


def logsumexp(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return `log(sum(exp(x)))` without overflow, in at least float32."""
    x = upcast(as_floating(x))
    if 0 in x.shape:
        return elementwise.log(sum(x, dim, keepdim))
    largest = amax(tensors.detach(x), dim, keepdim=True)
    shift = where(elementwise.isfinite(largest), largest, 0.0)
    total = sum(elementwise.exp(x - shift), dim, keepdim)
    # Not `shift`, since Paddle's exp(-inf) is not quite 0.
    return elementwise.log(total) + tensors.reshape(largest, total.shape)


def _reduce(name: Reduction, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    return backend().kernels.reduce(name, x, checked_dims(x, dim), keepdim) if x.ndim else x


def _checked_extreme(name: Reduction, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    if x.ndim == 0:
        return x
    dims = checked_dims(x, dim)
    if 0 in (x.shape[each] for each in dims):
        raise SetupError(f"{name} needs at least one element, but got the shape {shape_of(x)}.")
    return cast_like(_extreme(name, widened(x), dims, keepdim), x)


@replaceable
def _extreme(name: Reduction, x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    return backend().kernels.reduce(name, x, dims, keepdim)


@replaceable
def _prod(x: Tensor, dim: int) -> Tensor:
    """Multiply halves until one entry is left. Paddle's and OneFlow's own divide by a zero."""
    if x.shape[dim] == 0:
        return sum(x, dim, keepdim=True) + 1
    while half := x.shape[dim] // 2:
        first, second, *odd = tensors.split(x, half, dim)
        x = tensors.cat([first * second, *odd], dim)
    return x


def _root(x: Tensor, degree: float) -> Tensor:
    """Return a root whose gradient at 0 is 0, as in PyTorch's norms."""
    is_zero = x == 0
    return where(is_zero, 0.0, where(is_zero, 1.0, x) ** (1 / degree))
