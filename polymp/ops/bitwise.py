"""Bitwise operators on integers and booleans. OneFlow's own treat any integer as a boolean."""

from __future__ import annotations

from polymp.errors import SetupError
from polymp.interfaces.types import FLOAT_DTYPES, Operand, Tensor
from polymp.ops import logic, reductions
from polymp.ops._promotion import accumulable, cast_like, promoted, result_dtype
from polymp.ops._replaceable import replaceable
from polymp.ops.arithmetic import div, remainder
from polymp.ops.scans import cumprod
from polymp.ops.tensors import astype, filled_like, unsqueeze


def bitwise_not(x: Tensor) -> Tensor:
    """Return `~x`, for integers or booleans."""
    return ~x if _are_booleans(x) else cast_like(accumulable(x) * -1 - 1, x)


def bitwise_and(x: Operand, y: Operand) -> Tensor:
    """Return `x & y`, for integers or booleans."""
    if _are_booleans(x, y):
        return logic.logical_and(x, y)
    dtype, (x, y) = promoted(x, y)
    return astype(_common_bits(x, y), dtype)


def bitwise_or(x: Operand, y: Operand) -> Tensor:
    """Return `x | y`, for integers or booleans."""
    if _are_booleans(x, y):
        return logic.logical_or(x, y)
    dtype, (x, y) = promoted(x, y)
    return astype(x + y - _common_bits(x, y), dtype)


def bitwise_xor(x: Operand, y: Operand) -> Tensor:
    """Return `x ^ y`, for integers or booleans."""
    if _are_booleans(x, y):
        return logic.logical_xor(x, y)
    dtype, (x, y) = promoted(x, y)
    return astype(x + y - _common_bits(x, y) * 2, dtype)


def _are_booleans(*operands: Operand) -> bool:
    if (dtype := result_dtype(*operands)) in FLOAT_DTYPES:
        raise SetupError(f"Bitwise operators need integers or booleans, but got {dtype}.")
    return dtype == "bool"


@replaceable
def _common_bits(x: Tensor, y: Tensor) -> Tensor:
    """Return `x & y` for int64 tensors, by spreading the bits out along a new dimension."""
    powers = cumprod(filled_like(x, [62], 2), 0)  # 2 to 2 ** 62

    def middle_bits(value: Tensor) -> Tensor:
        return remainder(div(unsqueeze(value, -1), powers, rounding_mode="floor"), 2)

    lowest = remainder(x, 2) * remainder(y, 2)
    highest = logic.where((x < 0) & (y < 0), -(2**63), 0)
    return lowest + reductions.sum(middle_bits(x) * middle_bits(y) * powers, -1) + highest
