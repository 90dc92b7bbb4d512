"""Arithmetic on two operands, each a tensor or a number, which are promoted as in PyTorch.

Python's own operators are enough for floating tensors of one dtype. With integers, booleans or a
mix of dtypes, Paddle raises and OneFlow rounds differently, and these functions do neither.
"""

from __future__ import annotations

import math
from typing import Literal

from polymp.errors import SetupError, check_choice
from polymp.interfaces.types import FLOAT_DTYPES, Operand, Tensor
from polymp.ops import elementwise
from polymp.ops._promotion import cast_like, is_tensor, promoted, result_dtype
from polymp.ops._replaceable import replaceable
from polymp.ops.logic import where
from polymp.ops.tensors import astype, detach


@replaceable
def add(x: Operand, y: Operand, *, alpha: float = 1) -> Tensor:
    """Return `x + alpha * y`, for any mix of dtypes."""
    dtype, (x, y) = promoted(x, y)
    return astype(x + (y if alpha == 1 else y * alpha), dtype)


@replaceable
def sub(x: Operand, y: Operand, *, alpha: float = 1) -> Tensor:
    """Return `x - alpha * y`, for any mix of dtypes."""
    dtype, (x, y) = promoted(x, y)
    return astype(x - (y if alpha == 1 else y * alpha), dtype)


@replaceable
def mul(x: Operand, y: Operand) -> Tensor:
    """Return `x * y`, for any mix of dtypes."""
    dtype, (x, y) = promoted(x, y)
    return astype(x * y, dtype)


def div(
    x: Operand, y: Operand, *, rounding_mode: Literal["floor", "trunc"] | None = None
) -> Tensor:
    """Return `x / y`, for any mix of dtypes.

    Args:
        x: The dividend.
        y: The divisor.
        rounding_mode: None for a floating result, "floor" to round down as Python's `//` does, or
            "trunc" to round towards zero. The last two keep an integer dtype.

    Raises:
        SetupError: `rounding_mode` is unknown, or integers are divided by the number 0.

    Example:
        >>> polymp.to_numpy(ops.div(polymp.tensor([7, -7]), 2, rounding_mode="floor")).tolist()
        [3, -4]
    """
    if rounding_mode is not None:
        check_choice("rounding_mode", rounding_mode, (None, "floor", "trunc"))
        _check_divisor(x, y)
    return _div(x, y, rounding_mode=rounding_mode)


def remainder(x: Operand, y: Operand) -> Tensor:
    """Return the remainder of `x / y` that has the sign of `y`, as Python's `%` does."""
    _check_divisor(x, y)
    return _remainder(x, y)


def fmod(x: Operand, y: Operand) -> Tensor:
    """Return the remainder of `x / y` that has the sign of `x`."""
    _check_divisor(x, y)
    return _fmod(x, y)


@replaceable
def pow(x: Operand, y: Operand) -> Tensor:
    """Return `x ** y`, for any mix of dtypes. Integers give integers."""
    if result_dtype(x, y) not in FLOAT_DTYPES:
        dtype, (x, y) = promoted(x, y)
        return astype(_integer_power(x, y), dtype)
    if is_tensor(x) and not is_tensor(y) and y != 0:
        dtype, (x,) = promoted(x, floating=True)
        return astype(x ** float(y), dtype)  # type: ignore[arg-type]
    dtype, (x, y) = promoted(x, y)
    # OneFlow's gradient of 0 ** 0 is NaN.
    return astype(where((x == 0) & (y == 0), 1.0, x) ** y, dtype)


@replaceable
def atan2(y: Operand, x: Operand) -> Tensor:
    """Return the angle of the point `(x, y)` in radians, from -pi to pi."""
    dtype, (y, x) = promoted(y, x, floating=True)
    # The ratio of the smaller to the larger has a finite gradient on both axes.
    is_steep = elementwise.abs(x) < elementwise.abs(y)
    smaller, larger = where(is_steep, x, y), where(is_steep, y, x)
    angle = elementwise.atan(smaller / where(larger == 0, 1.0, larger))
    half_turn = cast_like(where(_has_sign_bit(y), -1.0, 1.0), y) * math.pi
    shallow = where(_has_sign_bit(x), half_turn + angle, angle)
    return astype(where(is_steep, half_turn * 0.5 - angle, shallow), dtype)


@replaceable
def _div(x: Operand, y: Operand, *, rounding_mode: str | None) -> Tensor:
    dtype, (x, y) = promoted(x, y, floating=rounding_mode is None)
    if rounding_mode is None:
        return astype(x / y, dtype)
    if dtype not in FLOAT_DTYPES:
        return astype(_integer_quotient(x, y, rounding_mode), dtype)
    if rounding_mode == "trunc":
        return astype(elementwise.trunc(x / y), dtype)
    return astype(elementwise.floor(_wide_ratio(x, y)), dtype)


@replaceable
def _fmod(x: Operand, y: Operand) -> Tensor:
    dtype, (x, y) = promoted(x, y)
    if dtype not in FLOAT_DTYPES:
        return astype(x - _integer_quotient(x, y, "trunc") * y, dtype)
    x, y = astype(x, "float64"), astype(y, "float64")
    quotient = elementwise.trunc(detach(x) / detach(y))
    return astype(x - quotient * where(quotient == 0, 0.0, y), dtype)  # y may be infinite


@replaceable
def _remainder(x: Operand, y: Operand) -> Tensor:
    dtype, (x, y) = promoted(x, y)
    rest = _fmod(x, y)
    return astype(where(_opposes(rest, y), rest + y, rest), dtype)


def _check_divisor(x: Operand, y: Operand) -> None:
    if not is_tensor(y) and y == 0 and result_dtype(x, y) not in FLOAT_DTYPES:
        raise SetupError("Cannot divide integers by 0.")


def _wide_ratio(x: Tensor, y: Tensor) -> Tensor:
    return astype(x, "float64") / astype(y, "float64")


def _integer_quotient(x: Tensor, y: Tensor, rounding_mode: str) -> Tensor:
    """Divide int64 tensors exactly: estimate in float64, and then correct for what is left."""
    quotient = astype(elementwise.floor(_wide_ratio(x, y)), "int64")
    quotient = quotient + astype(elementwise.floor(_wide_ratio(x - quotient * y, y)), "int64")
    rest = x - quotient * y
    quotient = quotient - astype(_opposes(rest, y), "int64")
    if rounding_mode == "floor":
        return quotient
    return quotient + astype((rest != 0) & (quotient < 0), "int64")


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """Square and multiply, since OneFlow's power is a float32."""
    # Outside 0 to 63, only the bases 0, 1 and -1 have a power in range, and parity decides it.
    is_negative = exponent < 0
    left = where(is_negative | ~(exponent < 64), _remainder(exponent, 2) + 62, exponent)
    factor, result = where(is_negative & (elementwise.abs(base) != 1), 0, base), base * 0 + 1
    for _ in range(6):
        half = astype(astype(left, "float32") * 0.5, "int64")
        result = where(left == half * 2, result, result * factor)
        left, factor = half, factor * factor
    return result


def _opposes(rest: Tensor, divisor: Tensor) -> Tensor:
    """Tell where a remainder is not zero and has the other sign than the divisor."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _has_sign_bit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / detach(x) < 0)  # the second is for -0.0
