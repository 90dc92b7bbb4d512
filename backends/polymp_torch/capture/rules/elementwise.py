"""Rules for arithmetic and reductions."""

from __future__ import annotations

import functools
from typing import Any

from polymp.porting.capture.emitter import NoRule
from polymp.porting.capture.graph import Variable
from polymp_torch.capture.emitter import Emitter
from polymp_torch.capture.rules.table import RULES, rename, rule

rename(
    __and__="bitwise_and",
    __or__="bitwise_or",
    __xor__="bitwise_xor",
    __iand__="bitwise_and",
    __ior__="bitwise_or",
    __ixor__="bitwise_xor",
    _log_softmax="log_softmax",
    _safe_softmax="softmax",
    _softmax="softmax",
    bmm="matmul",
    clip="clamp",
    greater="gt",
    greater_equal="ge",
    less="lt",
    less_equal="le",
    linalg_vector_norm="vector_norm",
    log_sigmoid="logsigmoid",
    mm="matmul",
    not_equal="ne",
)


def _arithmetic(symbol: str, function: str, emit: Emitter, x: Any, y: Any, *_: Any) -> Variable:
    if emit.arguments.get("alpha", 1) != 1 or emit.arguments.get("rounding_mode"):
        return emit.alike(function)
    return emit.arithmetic(symbol, x, y, emit.result.dtype)


for _symbol, _names in {
    "+": ("add",),
    "-": ("sub", "subtract"),
    "*": ("mul", "multiply"),
    "/": ("div", "divide", "true_divide"),
}.items():
    RULES.update(dict.fromkeys(_names, functools.partial(_arithmetic, _symbol, _names[0])))


@rule("rsub")
def reversed_sub(emit: Emitter, x: Variable, y: Any, alpha: Any) -> Variable:
    return _arithmetic("-", "sub", emit, y, x) if alpha == 1 else emit.sub(y, x, alpha=alpha)


@rule("floor_divide")
def floor_divide(emit: Emitter, x: Any, y: Any) -> Variable:
    return emit.div(x, y, rounding_mode="floor")


@rule("clamp_min")
def clamp_min(emit: Emitter, x: Variable, bound: Any) -> Variable:
    return emit.clamp(x, min=bound)


@rule("clamp_max")
def clamp_max(emit: Emitter, x: Variable, bound: Any) -> Variable:
    return emit.clamp(x, max=bound)


@rule("relu6")
def relu6(emit: Emitter, x: Variable) -> Variable:
    return emit.hardtanh(x, 0, 6)


@rule("where")
def where(emit: Emitter, condition: Variable, *choices: Any) -> Variable:
    if not choices:
        raise NoRule
    return emit.where(emit.cast(condition, "bool"), *choices)


@rule("matmul")
def matmul(emit: Emitter, x: Variable, y: Variable) -> Variable:
    if min(x.ndim, y.ndim) < 2:
        raise NoRule
    return emit.matmul(x, y)


@rule("einsum")
def einsum(emit: Emitter, equation: str, operands: Any, *_: Any) -> Variable:
    return emit.einsum(equation, *operands)


def _extreme(name: str, emit: Emitter, x: Variable, *others: Any) -> Any:
    """`max` and `min` each name three things: over a tensor, of two, and along a dimension."""
    if not others:
        return emit.function(f"a{name}", x)
    if isinstance(others[0], Variable):
        return emit.function(f"{name}imum", x, others[0])
    return emit.alike(name)


def _index_of_extreme(name: str, emit: Emitter, x: Variable, dim: Any, keepdim: bool) -> Variable:
    if dim is None:  # polymp's default is the last dimension
        return emit.reshape(emit.function(name, emit.reshape(x, [-1]), 0), emit.result.shape)
    return emit.alike(name)


def _spread(name: str, emit: Emitter, x: Variable, *_: Any) -> Variable:
    given = emit.arguments
    correction = int(given["unbiased"]) if "unbiased" in given else given["correction"]
    correction, keepdim = 1 if correction is None else correction, given.get("keepdim", False)
    return emit.function(name, x, given.get("dim") or None, correction=correction, keepdim=keepdim)


for _rule, _names in (
    (_extreme, ("max", "min")),
    (_index_of_extreme, ("argmax", "argmin")),
    (_spread, ("var", "std")),
):
    RULES.update({name: functools.partial(_rule, name) for name in _names})


@rule("var_mean")
def var_mean(emit: Emitter, x: Variable, *_: Any) -> tuple[Variable, Variable]:
    dim, keepdim = emit.arguments.get("dim") or None, emit.arguments.get("keepdim", False)
    return _spread("var", emit, x), emit.mean(x, dim, keepdim)
