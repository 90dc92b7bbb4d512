"""Comparisons, logic and choosing between values.

An operand may be a tensor or a number. Operands broadcast, and are promoted as in PyTorch.
"""

from __future__ import annotations

from polymp.errors import SetupError
from polymp.interfaces.types import FLOAT_DTYPES, Operand, Tensor
from polymp.ops._promotion import NARROW_DTYPES, as_tensors, is_tensor, promoted, result_dtype
from polymp.ops._replaceable import replaceable
from polymp.ops.elementwise import isnan
from polymp.ops.tensors import astype, dtype
from polymp.registry import backend


@replaceable
def eq(x: Operand, y: Operand) -> Tensor:
    """Return `x == y` for each element, for any mix of dtypes."""
    _, (x, y) = promoted(x, y)
    return x == y


@replaceable
def ne(x: Operand, y: Operand) -> Tensor:
    """Return `x != y` for each element, for any mix of dtypes."""
    _, (x, y) = promoted(x, y)
    return x != y


@replaceable
def lt(x: Operand, y: Operand) -> Tensor:
    """Return `x < y` for each element, for any mix of dtypes."""
    _, (x, y) = promoted(x, y)
    # Python would turn `x < y` into `y > x` if y is a parameter, whose class derives from x's.
    return x.__lt__(y)


@replaceable
def le(x: Operand, y: Operand) -> Tensor:
    """Return `x <= y` for each element, for any mix of dtypes."""
    _, (x, y) = promoted(x, y)
    return x.__le__(y)


@replaceable
def gt(x: Operand, y: Operand) -> Tensor:
    """Return `x > y` for each element, for any mix of dtypes."""
    return lt(y, x)  # to OneFlow's own > and >=, a NaN is greater than anything


@replaceable
def ge(x: Operand, y: Operand) -> Tensor:
    """Return `x >= y` for each element, for any mix of dtypes."""
    return le(y, x)


def logical_not(x: Tensor) -> Tensor:
    """Return a boolean tensor that is True where `x` is zero."""
    return ~astype(x, "bool")


def logical_and(x: Operand, y: Operand) -> Tensor:
    """Return a boolean tensor that is True where neither operand is zero."""
    x, y = as_tensors("bool", x, y)
    return x & y


def logical_or(x: Operand, y: Operand) -> Tensor:
    """Return a boolean tensor that is True where at least one operand is not zero."""
    x, y = as_tensors("bool", x, y)
    return x | y


def logical_xor(x: Operand, y: Operand) -> Tensor:
    """Return a boolean tensor that is True where exactly one operand is not zero."""
    x, y = as_tensors("bool", x, y)
    return x != y


def where(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    """Take elements from `x` where `condition` is True, and from `y` elsewhere.

    Args:
        condition: A boolean tensor.
        x: A number, or a tensor that broadcasts with `condition` and `y`.
        y: A number, or a tensor that broadcasts with `condition` and `x`.

    Example:
        >>> x = ops.arange(4)
        >>> polymp.to_numpy(ops.where(x < 2, x, 0.5)).tolist()
        [0.0, 1.0, 0.5, 0.5]
    """
    tensors, result = backend().tensors, result_dtype(x, y)
    wide = "int32" if result in NARROW_DTYPES else result

    def operand(value: Operand) -> Tensor:
        if is_tensor(value):
            return tensors.cast(value, wide)
        return tensors.full([1] * condition.ndim, value, wide, tensors.device(condition))  # type: ignore[arg-type]

    return tensors.cast(backend().kernels.where(condition, operand(x), operand(y)), result)


@replaceable
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """Return `x`, with `value` wherever the boolean `mask` is True. The dtype stays that of `x`."""
    if dtype(mask) != "bool":
        raise SetupError(f"masked_fill needs a boolean mask, but got {dtype(mask)}.")
    return where(mask, *as_tensors(dtype(x), value, x))


@replaceable
def clamp(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limit each element to the range from `min` to `max`, and leave a NaN as it is.

    Args:
        x: The tensor to limit.
        min: The lower bound: a number, a tensor that broadcasts with `x`, or None for no bound.
        max: The upper bound, likewise.

    Example:
        >>> x = polymp.tensor([-3.0, 0.5, 3.0, np.nan])
        >>> polymp.to_numpy(ops.clamp(x, -1.0, 1.0)).tolist()
        [-1.0, 0.5, 1.0, nan]
    """
    for bound, is_beyond in (min, lt), (max, gt):
        if bound is not None:
            outside = is_beyond(x, bound)
            x = where(outside | isnan(bound) if is_tensor(bound) else outside, bound, x)
    return x


@replaceable
def maximum(x: Operand, y: Operand) -> Tensor:
    """Return the larger of each pair of elements, or a NaN. Equal ones share the gradient."""
    result, (x, y) = promoted(x, y)
    return astype(where(lt(x, y), y, where(lt(y, x), x, _tied(x, y))), result)


@replaceable
def minimum(x: Operand, y: Operand) -> Tensor:
    """Return the smaller of each pair of elements, or a NaN. Equal ones share the gradient."""
    result, (x, y) = promoted(x, y)
    return astype(where(lt(x, y), x, where(lt(y, x), y, _tied(x, y))), result)


def _tied(x: Tensor, y: Tensor) -> Tensor:
    """Return the value for elements of which neither is less: they are equal, or one is NaN."""
    return x * 0.5 + y * 0.5 if dtype(x) in FLOAT_DTYPES else x
