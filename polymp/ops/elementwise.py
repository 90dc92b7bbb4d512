"""Functions of one element. Those with floating results take integers and booleans as float32."""

from __future__ import annotations

from polymp.interfaces.kernels import Elementwise
from polymp.interfaces.types import Tensor
from polymp.native.arrays import is_floating
from polymp.ops._promotion import as_floating, as_tensors, cast_like, widened
from polymp.ops._replaceable import replaceable
from polymp.registry import backend


def abs(x: Tensor) -> Tensor:
    """Return the absolute value of each element."""
    return cast_like(backend().kernels.elementwise("abs", widened(x)), x)


@replaceable
def neg(x: Tensor) -> Tensor:
    """Return `-x`. Unlike OneFlow's own operator, it keeps an integer dtype."""
    return cast_like(widened(x) * -1, x)


@replaceable
def sign(x: Tensor) -> Tensor:
    """Return -1, 0 or 1 for each element, and 0 for a NaN."""
    values = as_floating(x)
    (zero, _), kernels = as_tensors(backend().tensors.dtype(values), 0, values), backend().kernels
    return cast_like(kernels.where(isnan(values), zero, kernels.elementwise("sign", values)), x)


def square(x: Tensor) -> Tensor:
    """Return the square of each element."""
    return _floating("square", x) if is_floating(x) else cast_like(widened(x) * widened(x), x)


@replaceable
def reciprocal(x: Tensor) -> Tensor:
    """Return `1 / x` for each element."""
    return 1 / as_floating(x)


def floor(x: Tensor) -> Tensor:
    """Round each element down."""
    return _rounded("floor", x)


def ceil(x: Tensor) -> Tensor:
    """Round each element up."""
    return _rounded("ceil", x)


def round(x: Tensor) -> Tensor:
    """Round each element to the nearest integer, and a tie to the even one."""
    return _rounded("round", x)


def trunc(x: Tensor) -> Tensor:
    """Round each element towards zero."""
    return _rounded("trunc", x)


def exp(x: Tensor) -> Tensor:
    """Return e to the power of each element."""
    return _floating("exp", x)


def expm1(x: Tensor) -> Tensor:
    """Return `exp(x) - 1` for each element, accurately near 0."""
    return _floating("expm1", x)


def log(x: Tensor) -> Tensor:
    """Return the natural logarithm of each element."""
    return _floating("log", x)


def log1p(x: Tensor) -> Tensor:
    """Return `log(1 + x)` for each element, accurately near 0."""
    return _floating("log1p", x)


def log2(x: Tensor) -> Tensor:
    """Return the logarithm to base 2 of each element."""
    return _floating("log2", x)


def log10(x: Tensor) -> Tensor:
    """Return the logarithm to base 10 of each element."""
    return _floating("log10", x)


def sqrt(x: Tensor) -> Tensor:
    """Return the square root of each element."""
    return _floating("sqrt", x)


def rsqrt(x: Tensor) -> Tensor:
    """Return `1 / sqrt(x)` for each element."""
    return _floating("rsqrt", x)


def erf(x: Tensor) -> Tensor:
    """Return the error function of each element."""
    return _floating("erf", x)


def sin(x: Tensor) -> Tensor:
    """Return the sine of each element, an angle in radians."""
    return _floating("sin", x)


def cos(x: Tensor) -> Tensor:
    """Return the cosine of each element, an angle in radians."""
    return _floating("cos", x)


def tan(x: Tensor) -> Tensor:
    """Return the tangent of each element, an angle in radians."""
    return _floating("tan", x)


def asin(x: Tensor) -> Tensor:
    """Return the arcsine of each element, in radians."""
    return _floating("asin", x)


def acos(x: Tensor) -> Tensor:
    """Return the arccosine of each element, in radians."""
    return _floating("acos", x)


def atan(x: Tensor) -> Tensor:
    """Return the arctangent of each element, in radians."""
    return _floating("atan", x)


def sinh(x: Tensor) -> Tensor:
    """Return the hyperbolic sine of each element."""
    return _floating("sinh", x)


def cosh(x: Tensor) -> Tensor:
    """Return the hyperbolic cosine of each element."""
    return _floating("cosh", x)


def tanh(x: Tensor) -> Tensor:
    """Return the hyperbolic tangent of each element."""
    return _floating("tanh", x)


def asinh(x: Tensor) -> Tensor:
    """Return the inverse hyperbolic sine of each element."""
    return _floating("asinh", x)


def acosh(x: Tensor) -> Tensor:
    """Return the inverse hyperbolic cosine of each element."""
    return _floating("acosh", x)


def atanh(x: Tensor) -> Tensor:
    """Return the inverse hyperbolic tangent of each element."""
    return _floating("atanh", x)


def isfinite(x: Tensor) -> Tensor:
    """Return a boolean tensor that is True where `x` is neither infinite nor NaN."""
    return _floating("isfinite", x)


def isinf(x: Tensor) -> Tensor:
    """Return a boolean tensor that is True where `x` is infinite."""
    return _floating("isinf", x)


def isnan(x: Tensor) -> Tensor:
    """Return a boolean tensor that is True where `x` is NaN."""
    return _floating("isnan", x)


def _floating(name: Elementwise, x: Tensor) -> Tensor:
    return backend().kernels.elementwise(name, as_floating(x))


def _rounded(name: Elementwise, x: Tensor) -> Tensor:
    return _floating(name, x) if is_floating(x) else x
