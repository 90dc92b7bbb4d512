"""PyTorch's type promotion, which the other frameworks refuse or do differently."""

from __future__ import annotations

import functools
from numbers import Integral
from typing import TypeGuard

import numpy as np

from polymp.distributed.mesh import current_mesh
from polymp.interfaces.types import FLOAT_DTYPES, HALF_DTYPES, Operand, Tensor
from polymp.numerics.policy import upcast
from polymp.registry import backend

_ASCENDING = ("bool", "uint8", "int8", "int16", "int32", "int64", *FLOAT_DTYPES)
_UNORDERED = {frozenset(HALF_DTYPES): "float32", frozenset({"uint8", "int8"}): "int16"}
NARROW_DTYPES = ("bool", "uint8", "int8", "int16")
"""Paddle and OneFlow can cast these, but lack most other kernels for them."""


def is_tensor(value: Operand) -> TypeGuard[Tensor]:
    return backend().tensors.is_tensor(value)


def result_dtype(*operands: Operand) -> str:
    """Return the dtype that `torch.result_type` gives.

    Tensors without dimensions, and then numbers, count only if they are of a higher kind than
    what came before: an integer beside booleans, or a float beside integers.
    """
    tensors = [each for each in operands if is_tensor(each)]
    groups = (
        [backend().tensors.dtype(each) for each in tensors if each.ndim],
        [backend().tensors.dtype(each) for each in tensors if not each.ndim],
        [_number_dtype(each) for each in operands if not is_tensor(each)],
    )
    return max((functools.reduce(_promote, group) for group in groups if group), key=_kind)


def as_tensors(dtype: str, *operands: Operand) -> list[Tensor]:
    """Return the operands as tensors of `dtype` on one device, ready to broadcast."""
    tensors, given = backend().tensors, [each for each in operands if is_tensor(each)]
    device = tensors.device(given[0]) if given else current_mesh().device
    shape = [1] * max((each.ndim for each in given), default=0)
    number = float if dtype in FLOAT_DTYPES else bool if dtype == "bool" else int
    return [
        tensors.cast(each, dtype)
        if is_tensor(each)
        else tensors.full(shape, number(each), dtype, device)  # type: ignore[arg-type]
        for each in operands
    ]


def promoted(*operands: Operand, floating: bool = False) -> tuple[str, list[Tensor]]:
    """Return the result's dtype, and the operands in one that every framework can compute in.

    That is int64, float32 or float64. With `floating`, integers give a float32 result.
    """
    dtype = result_dtype(*operands)
    if floating and dtype not in FLOAT_DTYPES:
        dtype = "float32"
    wide = "float32" if dtype in HALF_DTYPES else dtype if dtype in FLOAT_DTYPES else "int64"
    return dtype, as_tensors(wide, *operands)


def as_floating(x: Tensor) -> Tensor:
    """Return a floating tensor as it is, and any other as float32."""
    tensors = backend().tensors
    return x if tensors.dtype(x) in FLOAT_DTYPES else tensors.cast(x, "float32")


def accumulable(x: Tensor) -> Tensor:
    """Return half precision as float32, and booleans and integers as int64."""
    tensors = backend().tensors
    return upcast(x) if tensors.dtype(x) in FLOAT_DTYPES else tensors.cast(x, "int64")


def widened(x: Tensor) -> Tensor:
    """Return a tensor of one of the `NARROW_DTYPES` as int32, and any other as it is."""
    tensors = backend().tensors
    return tensors.cast(x, "int32") if tensors.dtype(x) in NARROW_DTYPES else x


def cast_like(result: Tensor, x: Tensor) -> Tensor:
    return backend().tensors.cast(result, backend().tensors.dtype(x))


def _promote(first: str, second: str) -> str:
    return _UNORDERED.get(frozenset({first, second})) or max(first, second, key=_ASCENDING.index)


def _kind(dtype: str) -> int:
    return 2 if dtype in FLOAT_DTYPES else int(dtype != "bool")


def _number_dtype(number: object) -> str:
    if isinstance(number, (bool, np.bool_)):
        return "bool"
    return "int64" if isinstance(number, Integral) else "float32"
