"""Computing with sizes on the host.

PIR has no numbers: a size, an axis or a factor is a small tensor. Those that follow from constants
and sizes alone become arrays of numbers and formulas here, and never run as tensors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polymp.interfaces.types import Array
from polymp.porting.capture.graph import leaves
from polymp.porting.capture.sizes import Computed, Number, Symbolic, computed, rounded_up, truncated
from polymp_paddle.pir.operators import Operator

_MOST_NUMBERS = 32
_TRUTHS = ("==", "!=", "<", "<=", ">", ">=", "and", "or")


@dataclass(frozen=True, eq=False)
class Numbers:
    """A small tensor whose elements are each a `Number`."""

    values: Array
    dtype: str

    @staticmethod
    def of(values: Any, dtype: str) -> Numbers:
        return Numbers(_each(functools.partial(converted, dtype=dtype), values), dtype)


def converted(number: Number, dtype: str) -> Number:
    if dtype == "bool":
        is_truth = isinstance(number, Computed) and number.operator in _TRUTHS
        return number if is_truth else computed("!=", number, 0)
    if "float" in dtype:
        return number if isinstance(number, Symbolic) else float(number)
    return truncated(number) if isinstance(number, Symbolic) else min(int(number), 2**63 - 1)


def can_fold(operator: Operator) -> bool:
    name, shape = operator.name.removesuffix("_"), operator.results[0].shape
    is_small = min(shape, default=0) >= 0 and math.prod(shape) <= _MOST_NUMBERS
    return is_small and (name in _FOLDS or name == "builtin.combine")


def folded(operator: Operator, operands: Sequence[Any]) -> Numbers | list[Any] | None:
    """Return the operator's result, or None if it must run on tensors."""
    name, result = operator.name.removesuffix("_"), operator.results[0]
    if name == "builtin.combine":
        return list(operands)
    if name == "assign_value":
        operands = ()  # only the tensor that it overwrites
    if not can_fold(operator) or not all(isinstance(x, Numbers) for x in leaves(operands)):
        return None
    arrays = [[y.values for y in x] if isinstance(x, list) else x.values for x in operands]
    try:
        values = np.array(_FOLDS[name](operator.attributes, *arrays), object)
        if values.size == 1:
            values = np.full(result.shape, values.item(), object)
        return Numbers.of(values.reshape(result.shape), result.dtype)
    except (TypeError, ValueError, ArithmeticError, LookupError):  # such as a formula for an axis
        return None


def _each(function: Callable[..., Number], *arrays: Any) -> Array:
    operands = (np.array(each, object) for each in arrays)
    return np.array(np.frompyfunc(function, len(arrays), 1)(*operands), object)


def _binary(operator: str) -> Callable[..., Array]:
    return lambda _, x, y: _each(functools.partial(computed, operator), x, y)


def _reduction(operator: str) -> Callable[..., Number]:
    def reduce(_: Any, x: Array, *axes: Array) -> Number:
        (length,) = x.shape
        return functools.reduce(functools.partial(computed, operator), x[:length])

    return reduce


def _scale(attributes: Any, x: Array, factor: Array) -> Any:
    by, bias = (_whole(each) for each in (factor.item(), attributes["bias"]))
    return x * by + bias if attributes["bias_after_scale"] else (x + bias) * by


def _whole(number: Number) -> Number:
    """PIR has every factor as a float, which would turn a size into one."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _places(attributes: Any, ndim: int, *bounds: Array) -> tuple[slice, ...]:
    index = [slice(None)] * ndim
    for axis, *each in zip(attributes["axes"], *bounds, strict=True):
        index[axis] = slice(*each)
    return tuple(index)


def _set(attributes: Any, x: Array, value: Any, *bounds: Array) -> Array:
    changed = x.copy()
    changed[_places(attributes, x.ndim, *bounds)] = value
    return changed


_BINARY = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "floor_divide": "//",
    "remainder": "%", "maximum": "max", "minimum": "min", "elementwise_pow": "pow",
    "equal": "==", "not_equal": "!=", "less_than": "<", "less_equal": "<=", "greater_than": ">",
    "greater_equal": ">=", "logical_and": "and", "logical_or": "or",
}  # fmt: skip
# Each takes the attributes and the operands. `folded` gives the result its shape and dtype.
_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: _binary(symbol) for name, symbol in _BINARY.items()},
    **dict.fromkeys(
        [
            "assign",
            "cast",
            "reshape",
            "squeeze",
            "unsqueeze",
            "flatten",
            "share_data",
            "full_with_tensor",
        ],
        lambda _, x, *shape: x,
    ),
    **dict.fromkeys(["full", "full_int_array"], lambda a: a["value"]),
    **dict.fromkeys(
        ["slice", "strided_slice"], lambda a, x, *bounds: x[_places(a, x.ndim, *bounds)]
    ),
    "assign_value": lambda a: a["values"],
    "full_like": lambda _, x, value: value,
    "scale": _scale,
    "ceil": lambda _, x: _each(rounded_up, x),
    "floor": lambda a, x: _binary("int")(a, x, 1),
    "sqrt": lambda a, x: _binary("pow")(a, x, 0.5),
    "pow": lambda a, x: _binary("pow")(a, x, a["y"]),
    "logical_not": lambda a, x: _binary("==")(a, x, 0),
    "sum": _reduction("+"),
    "prod": _reduction("*"),
    "all": _reduction("and"),
    "any": _reduction("or"),
    "stack": lambda a, xs: np.stack(xs, a["axis"]),
    "concat": lambda _, xs, axis: np.concatenate(xs, axis.item()),
    "gather": lambda _, x, index, axis: np.take(x, index.astype(int), axis.item()),
    "set_value": lambda a, x, *bounds: _set(a, x, a["values"], *bounds),
    "set_value_with_tensor": _set,
}
