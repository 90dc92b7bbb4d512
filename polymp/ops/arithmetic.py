"""Elementwise functions, activations and reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

from polymp.errors import check_choice
from polymp.interfaces.kernels import Elementwise, Reduction
from polymp.interfaces.types import Operand, Tensor
from polymp.native.arrays import is_floating
from polymp.numerics.policy import upcast
from polymp.ops._checks import checked_dim
from polymp.registry import backend

Dims: TypeAlias = int | Sequence[int] | None


def abs(x: Tensor) -> Tensor:
    """Elementwise absolute value."""
    return backend().kernels.elementwise("abs", x)


def exp(x: Tensor) -> Tensor:
    """Elementwise e to the power of `x`."""
    return _apply("exp", x)


def log(x: Tensor) -> Tensor:
    """Elementwise natural logarithm."""
    return _apply("log", x)


def sqrt(x: Tensor) -> Tensor:
    """Elementwise square root."""
    return _apply("sqrt", x)


def rsqrt(x: Tensor) -> Tensor:
    """Elementwise `1 / sqrt(x)`."""
    return _apply("rsqrt", x)


def sin(x: Tensor) -> Tensor:
    """Elementwise sine."""
    return _apply("sin", x)


def cos(x: Tensor) -> Tensor:
    """Elementwise cosine."""
    return _apply("cos", x)


def tanh(x: Tensor) -> Tensor:
    """Elementwise hyperbolic tangent."""
    return _apply("tanh", x)


def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _apply("sigmoid", x)


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`."""
    return _apply("relu", x)


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return _apply("silu", x)


def isfinite(x: Tensor) -> Tensor:
    """False for an infinity or a NaN."""
    return _apply("isfinite", x)


def isnan(x: Tensor) -> Tensor:
    """True for a NaN."""
    return _apply("isnan", x)


def gelu(x: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """The exact form, unless `approximate` is "tanh"."""
    check_choice("approximate", approximate, ("none", "tanh"))
    if approximate == "none":
        return backend().kernels.gelu(x)
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `x * negative_slope` elsewhere."""
    return where(x > 0, x, x * negative_slope)


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """Computed in float32 for a half-precision input."""
    return backend().kernels.softmax(upcast(x), checked_dim(x, dim))


def log_softmax(x: Tensor, dim: int = -1) -> Tensor:
    """Computed in float32 for a half-precision input."""
    return backend().kernels.log_softmax(upcast(x), checked_dim(x, dim))


def where(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    """`x` where the condition holds, and `y` elsewhere. Either may be a number."""
    tensors = backend().tensors
    dtypes = {tensors.dtype(each) for each in (x, y) if not isinstance(each, (int, float))}
    floating = any(isinstance(each, float) or is_floating(each) for each in (x, y))
    dtypes = {dtype for dtype in dtypes if ("float" in dtype) == floating}
    if len(dtypes) == 1:
        (dtype,) = dtypes
    else:
        dtype = "int64" if not floating else "float64" if "float64" in dtypes else "float32"

    def operand(value: Operand) -> Tensor:
        if isinstance(value, (int, float)):
            return tensors.full([1] * condition.ndim, value, dtype, tensors.device(condition))
        return tensors.cast(value, dtype)

    return backend().kernels.where(condition, operand(x), operand(y))


def clamp(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    """A NaN stays NaN."""
    x = x if min is None else where(x < min, min, x)
    return x if max is None else where(-x < -max, max, x)  # on OneFlow, NaN > 0 is true


def sum(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Booleans and integers are summed as int64."""
    counted = upcast(x) if is_floating(x) else backend().tensors.cast(x, "int64")
    return _reduce("sum", counted, dim, keepdim)


def mean(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Booleans and integers are averaged as float32."""
    return _reduce("mean", upcast(_floating(x)), dim, keepdim)


def amax(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The largest values; over all dimensions by default."""
    return _reduce("amax", x, dim, keepdim)


def amin(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The smallest values; over all dimensions by default."""
    return _reduce("amin", x, dim, keepdim)


def argmax(x: Tensor, dim: int = -1) -> Tensor:
    """The index of the largest value along `dim`."""
    return backend().kernels.argmax(x, checked_dim(x, dim))


def _floating(x: Tensor) -> Tensor:
    return x if is_floating(x) else backend().tensors.cast(x, "float32")


def _apply(name: Elementwise, x: Tensor) -> Tensor:
    return backend().kernels.elementwise(name, _floating(x))


def _reduce(name: Reduction, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    if x.ndim == 0:
        return x
    dims = range(x.ndim) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    return backend().kernels.reduce(name, x, [checked_dim(x, each) for each in dims], keepdim)
