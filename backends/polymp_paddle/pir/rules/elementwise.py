"""Rules for arithmetic, activations and reductions."""

from __future__ import annotations

import functools
from typing import Any

from polymp.porting.capture.emitter import NoRule
from polymp.porting.capture.graph import Variable
from polymp.porting.capture.sizes import Number, truncated
from polymp_paddle.pir.emitter import Emitter, Ints, Operand
from polymp_paddle.pir.folding import Numbers, converted
from polymp_paddle.pir.rules.table import RULES, rule

_SAME_NAME = (
    "abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh erf exp expm1 floor hardswish "
    "isfinite isinf isnan log log10 log1p log2 logical_not logsigmoid mish reciprocal relu rsqrt "
    "sigmoid sign silu sin sinh sqrt square tan tanh trunc"
)
_OF_TENSORS = "atan2 bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor"
_OF_NUMBERS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "floor_divide": "div",
    "remainder": "remainder", "elementwise_pow": "pow", "maximum": "maximum", "minimum": "minimum",
    "equal": "eq", "not_equal": "ne", "less_than": "lt", "less_equal": "le", "greater_than": "gt",
    "greater_equal": "ge",
}  # fmt: skip
_HUGE = 3e38  # where `clip` has no bound, PIR has float32's limit


def _unary(name: str, emit: Emitter, x: Variable) -> Any:
    return emit.function(name, x)


def _of_tensors(name: str, emit: Emitter, x: Variable, y: Variable) -> Any:
    return emit.function(name, x, y)


def _of_numbers(name: str, emit: Emitter, x: Any, y: Any) -> Any:
    def is_number(value: Any, other: Any) -> bool:
        fits = isinstance(value, Numbers) and isinstance(other, Variable)
        return fits and value.values.ndim <= other.ndim and value.dtype == other.dtype != "bool"

    x, y = (emit.operand(a) if is_number(a, b) else emit.tensor(a) for a, b in ((x, y), (y, x)))
    if name == "div" or (name == "/" and "int" in emit.result.dtype):
        return emit.div(x, y, rounding_mode="floor" if name == "div" else "trunc")
    if name in "+-*/":
        return emit.arithmetic(name, x, y, emit.result.dtype)
    return emit.function(name, x, y)


RULES.update({name: functools.partial(_unary, name) for name in _SAME_NAME.split()})
RULES.update({name: functools.partial(_of_tensors, name) for name in _OF_TENSORS.split()})
RULES.update({name: functools.partial(_of_numbers, own) for name, own in _OF_NUMBERS.items()})
RULES.update(
    swish=RULES["silu"],
    relu6=lambda emit, x: emit.hardtanh(x, 0.0, 6.0),
    hardtanh=lambda emit, x, *, t_min, t_max: emit.hardtanh(x, t_min, t_max),
    gelu=lambda emit, x, *, approximate: emit.gelu(x, "tanh" if approximate else "none"),
    leaky_relu=lambda emit, x, *, negative_slope: emit.leaky_relu(x, negative_slope),
    elu=lambda emit, x, *, alpha: emit.elu(x, alpha),
    selu=lambda emit, x, *, scale, alpha: emit.mul(emit.elu(x, alpha), scale),
    celu=lambda emit, x, *, alpha: emit.mul(emit.elu(emit.div(x, alpha)), alpha),
    softplus=lambda emit, x, *, beta, threshold: emit.softplus(x, beta, threshold),
    softsign=lambda emit, x: emit.div(x, emit.add(emit.abs(x), 1)),
    softmax=lambda emit, x, *, axis: emit.softmax(x, axis),
    log_softmax=lambda emit, x, *, axis: emit.log_softmax(x, axis),
    pow=lambda emit, x, *, y: emit.pow(x, y if "float" in x.dtype else int(y)),
    where=lambda emit, condition, x, y: emit.where(condition, x, y),
    lerp=lambda emit, x, y, weight: emit.add(x, emit.mul(weight, emit.sub(y, x))),
)


@rule("round")
def rounded(emit: Emitter, x: Variable, *, decimals: int = 0) -> Variable:
    if decimals:
        raise NoRule
    return emit.round(x)


@rule("hardsigmoid")
def hardsigmoid(emit: Emitter, x: Variable, *, slope: float, offset: float) -> Variable:
    return emit.hardtanh(emit.add(emit.mul(x, slope), offset), 0.0, 1.0)


@rule("swiglu")
def swiglu(emit: Emitter, x: Variable, y: Variable | None) -> Variable:
    x, y = emit.function("chunk", x, 2, -1, into=(Variable(), Variable())) if y is None else (x, y)
    return emit.mul(emit.silu(x), y)


@rule("scale")
def scale(emit: Emitter, x: Variable, by: Operand, *, bias: float, bias_after_scale: bool) -> Any:
    if isinstance(by, Variable):
        by = emit.reshape(emit.cast(by, x.dtype), [], into=Variable((), x.dtype))
    steps = [("*", by), ("+", bias)][:: 1 if bias_after_scale else -1]
    for symbol, y in steps:
        x = emit.arithmetic(
            symbol, x, y if isinstance(y, Variable) else converted(y, x.dtype), x.dtype
        )
    return x


@rule("clip")
def clip(emit: Emitter, x: Variable, low: Operand, high: Operand) -> Variable:
    def bound(value: Operand) -> Operand:
        if isinstance(value, Variable):
            return emit.reshape(emit.cast(value, x.dtype), [])
        return (
            None if isinstance(value, float) and abs(value) > _HUGE else converted(value, x.dtype)
        )

    low, high = bound(low), bound(high)
    return x if low is None and high is None else emit.clamp(x, low, high)


@rule("masked_fill")
def masked_fill(emit: Emitter, x: Variable, mask: Variable, value: Operand) -> Variable:
    return emit.where(emit.cast(mask, "bool"), value, x)


def _reduction(
    name: str,
    emit: Emitter,
    x: Variable,
    dims: Ints | None = None,
    *,
    axis: Any = (),
    keepdim: bool = False,
) -> Any:
    x = emit.cast(x, emit.result.dtype)
    result = emit.function(name, x, dims or axis or None, keepdim) if x.ndim else x
    return emit.astype(result, x.dtype) if x.dtype == "int32" else result


for _name in ("all", "amax", "amin", "any", "logsumexp", "mean", "prod", "sum"):
    RULES[_name] = functools.partial(_reduction, _name)
RULES.update(
    max=RULES["amax"],
    min=RULES["amin"],
    mean_all=RULES["mean"],
    dot=lambda emit, x, y: emit.sum(emit.mul(x, y), -1),
)


@rule("var")
def var(
    emit: Emitter, x: Variable, *, axis: Ints, keepdim: bool, unbiased: bool, correction: float
) -> Any:
    return emit.var(x, axis or None, correction=correction if unbiased else 0, keepdim=keepdim)


@rule("p_norm")
def p_norm(
    emit: Emitter, x: Variable, *, porder: float, axis: int, keepdim: bool, asvector: bool
) -> Any:
    return emit.vector_norm(x, porder, None if asvector else axis, keepdim)


@rule("frobenius_norm")
def frobenius_norm(
    emit: Emitter, x: Variable, dims: Ints, *, keep_dim: bool, reduce_all: bool
) -> Any:
    return emit.vector_norm(x, 2, None if reduce_all else dims, keep_dim)


@rule("cumsum")
def cumsum(
    emit: Emitter, x: Variable, axis: Number, *, flatten: bool, exclusive: bool, reverse: bool
) -> Variable:
    if exclusive or reverse:
        raise NoRule
    total = emit.cumsum(emit.reshape(x, [-1]) if flatten else x, 0 if flatten else axis)
    return total if "float" in x.dtype else emit.astype(total, emit.result.dtype)


def _place_of(
    name: str, emit: Emitter, x: Variable, axis: Number, *, flatten: bool, keepdims: bool
) -> Any:
    if flatten:
        found = emit.reshape(emit.function(name, emit.reshape(x, [-1]), 0), emit.result.shape)
    else:
        found = emit.function(name, x, axis, keepdims)
    return found if emit.result.dtype == "int64" else emit.astype(found, emit.result.dtype)


RULES.update({name: functools.partial(_place_of, name) for name in ("argmax", "argmin")})


@rule("topk")
def topk(emit: Emitter, x: Variable, k: Number, *, axis: int, largest: bool) -> Any:
    return emit.topk(x, truncated(k), axis, largest, into=(Variable(), Variable()))


@rule("argsort")
def argsort(emit: Emitter, x: Variable, *, axis: int, descending: bool) -> Any:
    return emit.sort(x, axis, descending, into=(Variable(), Variable()))
