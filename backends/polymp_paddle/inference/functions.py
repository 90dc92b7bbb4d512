"""The functions of `polymp.ops` on a static graph, through Paddle's own operators.

`polymp.ops` itself computes with sizes in Python, which would fix them. Paddle's inference engine
also fuses only its own operators.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.nn import functional
from paddle.pir import Value

from polymp.porting.program import OPERATORS

_KINDS = ("bool", "int", "float")


def is_value(x: object) -> bool:
    return isinstance(x, Value)


def size_of(x: Any, dim: int) -> Any:
    return x.shape[dim] if x.shape[dim] > 0 else paddle.shape(x)[dim].astype("int64")


def _sizes(x: Any) -> list[Any]:
    return [size_of(x, dim) for dim in range(x.ndim)]


def _dtype(x: Any) -> str:
    if isinstance(x, (bool, int, float)):
        return {bool: "bool", int: "int64", float: "float32"}[type(x)]
    return str(x.dtype).rpartition(".")[2].lower()


def _alike(*operands: Any) -> list[Any]:
    """Paddle takes only tensors of one dtype. As in PyTorch, a scalar counts only by its kind."""

    def rank(x: Any) -> tuple[int, bool, bool, str]:
        kind = next(at for at, name in enumerate(_KINDS) if name in _dtype(x))
        return kind, bool(getattr(x, "ndim", 0)), hasattr(x, "ndim"), _dtype(x)[-2:]

    dtype = _dtype(max(operands, key=rank))
    return [
        _full([], x, dtype)
        if isinstance(x, (int, float))
        else paddle.cast(x, dtype)
        if _dtype(x) != dtype
        else x
        for x in operands
    ]


def _full(shape: Sequence[Any], value: Any, dtype: str = "float32") -> Any:
    return paddle.full(shape, value.astype(dtype) if is_value(value) else value, dtype)


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y: function(*_alike(x, y))


def _counted(x: Any) -> Any:
    return x.astype("int64") if hasattr(x, "ndim") and _dtype(x) == "bool" else x


def _arithmetic(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y, alpha=1: _binary(function)(
        _counted(x), _counted(y) if alpha == 1 else y * alpha
    )


def _floating(x: Any) -> Any:
    return x if "float" in _dtype(x) else x.astype("float32") if hasattr(x, "ndim") else float(x)


def _div(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return _binary(paddle.floor_divide)(x, y)
    quotient = _binary(paddle.divide)(_floating(x), _floating(y))
    return paddle.trunc(quotient).astype(_alike(x, y)[0].dtype) if rounding_mode else quotient


def formula(symbol: str, x: Any, y: Any) -> Any:
    """Apply one of a program's `OPERATORS` to numbers, of which any may be a value."""
    if not (is_value(x) or is_value(y)):
        return OPERATORS[symbol](x, y)
    # Python's floats have 64 bits, which decides how a scaled size is rounded.
    if symbol in ("/", "pow") or "float" in _dtype(x) + _dtype(y):
        x, y = (_full([], each, "float64") for each in (x, y))
    if symbol == "int":
        return _div(x, y, "floor").astype("int64")
    return FUNCTIONS[_FORMULAS.get(symbol, symbol)](x, y)


def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    bounds = [dim % x.ndim], [0 if start is None else start], [2**31 - 1 if end is None else end]
    return paddle.slice(x, *bounds) if step == 1 else paddle.strided_slice(x, *bounds, [step])


def _select(x: Any, dim: int, index: Any) -> Any:
    return x[(*[slice(None)] * (dim % x.ndim), index)]


def _split(x: Any, sizes: Any, dim: int = 0) -> Any:
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[dim] - start) for start in range(0, x.shape[dim], sizes)]
    return paddle.split(x, sizes, dim)


def _index(x: Any, indices: Sequence[Any]) -> Any:
    return x[tuple(slice(None) if each is None else each for each in indices)]


def _slice_scatter(
    x: Any, src: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    return paddle.static.setitem(
        paddle.assign(x), (*[slice(None)] * (dim % x.ndim), slice(start, end, step)), src
    )


def _where(condition: Any, x: Any, y: Any) -> Any:
    return paddle.where(condition.astype("bool"), *_alike(x, y))


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    if "float" in _dtype(x) and not (is_value(min) or is_value(max)):
        return paddle.clip(x, min, max)
    x = x if min is None else _binary(paddle.maximum)(x, min)
    return x if max is None else _binary(paddle.minimum)(x, max)


def _pad(x: Any, pad: Sequence[Any], mode: str = "constant", value: float = 0) -> Any:
    if mode != "constant":
        amounts = [*pad, *[0] * (2 * (x.ndim - 2) - len(pad))]
        return functional.pad(x, amounts, mode, data_format=("NCL", "NCHW", "NCDHW")[x.ndim - 3])
    for at, amount in enumerate(pad):  # Paddle's own takes neither formulas nor negative amounts
        dim, is_after = x.ndim - 1 - at // 2, at % 2
        if isinstance(amount, int) and amount < 0:
            x = _slice(x, dim, *((None, amount) if is_after else (-amount, None)))
        elif is_value(amount) or amount:
            sizes = _sizes(x)
            filling = _full([*sizes[:dim], amount, *sizes[dim + 1 :]], value, _dtype(x))
            x = paddle.concat([x, filling] if is_after else [filling, x], dim)
    return x


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim=None, keepdim=False: function(x, axis=dim, keepdim=keepdim)


_FORMULAS = {
    "//": "floor_divide",
    "%": "remainder",
    "==": "eq",
    "!=": "ne",
    "<": "lt",
    "<=": "le",
    ">": "gt",
    ">=": "ge",
    "and": "logical_and",
    "or": "logical_or",
    "min": "minimum",
    "max": "maximum",
}
_SAME_BINARY = (
    "atan2 bitwise_and bitwise_or bitwise_xor floor_divide logical_and logical_or logical_xor "
    "maximum minimum pow remainder"
)
_BINARY = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less_than",
    "le": "less_equal",
    "gt": "greater_than",
    "ge": "greater_equal",
} | {name: name for name in _SAME_BINARY.split()}
_SAME = (
    "abs bitwise_not ceil einsum floor isfinite isinf isnan logical_not matmul neg reshape round "
    "sign square trunc"
)
_OF_FLOATS = (
    "acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log10 log1p log2 reciprocal rsqrt "
    "sin sinh sqrt tan tanh"
)
_ACTIVATIONS = "elu hardswish leaky_relu mish relu sigmoid silu softplus"
_REDUCTIONS = "all amax amin any logsumexp mean prod sum"

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(paddle, name) for name in _SAME.split()},
    **{
        name: lambda x, name=name: getattr(paddle, name)(_floating(x))
        for name in _OF_FLOATS.split()
    },
    **{name: getattr(functional, name) for name in _ACTIVATIONS.split()},
    **{name: _binary(getattr(paddle, own)) for name, own in _BINARY.items()},
    **{name: _reduction(getattr(paddle, name)) for name in _REDUCTIONS.split()},
    **dict.fromkeys(["+", "add"], _arithmetic(paddle.add)),
    **dict.fromkeys(["-", "sub"], _arithmetic(paddle.subtract)),
    **dict.fromkeys(["*", "mul"], _arithmetic(paddle.multiply)),
    **dict.fromkeys(["/", "div"], _div),
    **dict.fromkeys(["detach", "dropout"], lambda x, *_, **settings: x),
    "arange": lambda count, dtype="int64": paddle.arange(0, count, 1, "int64").astype(dtype),
    "argmax": lambda x, dim=-1, keepdim=False: paddle.argmax(x, dim, keepdim),
    "argmin": lambda x, dim=-1, keepdim=False: paddle.argmin(x, dim, keepdim),
    "astype": paddle.cast,
    "cat": lambda tensors, dim=0: paddle.concat(_alike(*tensors), dim),
    "chunk": lambda x, chunks, dim=0: _split(x, math.ceil(x.shape[dim] / chunks), dim),
    "clamp": _clamp,
    "cumsum": lambda x, dim: paddle.cumsum(_counted(x), dim),
    "embedding": lambda ids, weight, padding_idx=None: functional.embedding(ids, weight),
    "expand": paddle.expand,
    "flatten": lambda x, start_dim=0, end_dim=-1: paddle.flatten(x, start_dim, end_dim),
    "flip": paddle.flip,
    "full": _full,
    "gather": lambda x, dim, index: paddle.take_along_axis(x, index, dim, broadcast=False),
    "gelu": lambda x, approximate="none": functional.gelu(x, approximate == "tanh"),
    "grid_sample": functools.partial(functional.grid_sample, align_corners=False),
    "hardsigmoid": functional.hardsigmoid,
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: paddle.clip(x, min_val, max_val),
    "index": _index,
    "index_select": lambda x, dim, index: paddle.index_select(x, index, dim),
    "log_softmax": lambda x, dim=-1: x - paddle.logsumexp(x, dim, keepdim=True),  # Paddle's clips
    "logsigmoid": functional.log_sigmoid,
    "masked_fill": lambda x, mask, value: _where(mask, _full([], value, _dtype(x)), x),
    "masked_select": paddle.masked_select,
    "narrow": lambda x, dim, start, length: _slice(_slice(x, dim, start), dim, 0, length),
    "one_hot": lambda x, num_classes: functional.one_hot(x, num_classes).astype("int64"),
    "ones": lambda shape, dtype="float32": _full(shape, 1, dtype),
    "pad": _pad,
    "permute": lambda x, dims: paddle.transpose(x, [dim % x.ndim for dim in dims]),
    "repeat": paddle.tile,
    "repeat_interleave": lambda x, repeats, dim=None: paddle.repeat_interleave(x, repeats, dim),
    "roll": lambda x, shifts, dims=None: paddle.roll(x, shifts, dims),
    "select": _select,
    "select_scatter": lambda x, src, dim, index: _slice_scatter(
        x,
        paddle.unsqueeze(src, dim),
        dim,
        index,
        None if isinstance(index, int) and index == -1 else index + 1,
    ),
    "slice": _slice,
    "slice_scatter": _slice_scatter,
    "softmax": lambda x, dim=-1: functional.softmax(x, dim),
    "split": _split,
    "squeeze": paddle.squeeze,
    "stack": lambda tensors, dim=0: paddle.stack(_alike(*tensors), dim),
    "topk": lambda x, k, dim=-1, largest=True: paddle.topk(x, k, dim, largest),
    "transpose": paddle.swapaxes,
    "tril": paddle.tril,
    "triu": paddle.triu,
    "unsqueeze": paddle.unsqueeze,
    "var": lambda x, dim=None, correction=1, keepdim=False: paddle.var(
        x, dim, keepdim=keepdim, correction=correction
    ),
    "vector_norm": lambda x, ord=2, dim=None, keepdim=False: paddle.linalg.vector_norm(
        x, ord, dim, keepdim
    ),
    "where": _where,
    "zeros": lambda shape, dtype="float32": _full(shape, 0, dtype),
}
