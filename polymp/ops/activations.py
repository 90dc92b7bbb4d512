"""Activation functions."""

from __future__ import annotations

import math
from typing import Literal

from polymp.errors import SetupError, check_choice
from polymp.interfaces.types import Tensor
from polymp.native.arrays import is_floating
from polymp.numerics.policy import upcast
from polymp.ops._checks import checked_dim, shape_of
from polymp.ops._promotion import as_floating, cast_like
from polymp.ops._replaceable import replaceable
from polymp.ops.elementwise import exp, expm1, log1p, tanh
from polymp.ops.logic import clamp, ge, gt, le, where
from polymp.ops.tensors import chunk
from polymp.registry import backend


def sigmoid(x: Tensor) -> Tensor:
    """Return the logistic sigmoid, `1 / (1 + exp(-x))`, of each element."""
    return backend().kernels.elementwise("sigmoid", as_floating(x))


def relu(x: Tensor) -> Tensor:
    """Apply the ReLU activation, `max(x, 0)`, to each element."""
    return backend().kernels.elementwise("relu", x) if is_floating(x) else clamp(x, 0)


def silu(x: Tensor) -> Tensor:
    """Apply the SiLU activation, `x * sigmoid(x)`, to each element."""
    return backend().kernels.elementwise("silu", as_floating(x))


def gelu(x: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """Apply the GELU activation to each element.

    Args:
        x: A floating tensor.
        approximate: "none" for the exact form, or "tanh" for the approximation that GPT-2 uses.

    Raises:
        SetupError: `approximate` is neither of these.
    """
    check_choice("approximate", approximate, ("none", "tanh"))
    return backend().kernels.gelu(x) if approximate == "none" else _gelu_tanh(x)


@replaceable
def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """Keep the positive elements of `x`, and multiply the others by `negative_slope`."""
    x = as_floating(x)
    return where(x > 0, x, x * negative_slope)


@replaceable
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """Keep the positive elements of `x`, and turn the others into `alpha * (exp(x) - 1)`."""
    return where(x > 0, x, expm1(clamp(x, max=0.0)) * alpha)


@replaceable
def hardtanh(x: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """Limit `x` to a range, with no gradient at its ends. From 0 to 6, this is ReLU6."""
    return cast_like(where(le(x, min_val), min_val, where(ge(x, max_val), max_val, x)), x)


@replaceable
def hardsigmoid(x: Tensor) -> Tensor:
    """Return `x / 6 + 1 / 2`, limited to the range from 0 to 1."""
    return (hardtanh(x, -3.0, 3.0) + 3) / 6


@replaceable
def hardswish(x: Tensor) -> Tensor:
    """Return `x * hardsigmoid(x)` for each element."""
    return x * hardsigmoid(x)


@replaceable
def softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """Return `log(1 + exp(beta * x)) / beta`, or `x` itself where `beta * x > threshold`."""
    scaled = upcast(x) * beta
    is_linear = gt(scaled, threshold)
    # An overflow in the branch that is not taken would still make the gradient NaN.
    return where(is_linear, x, cast_like(log1p(exp(where(is_linear, 0.0, scaled))) / beta, x))


@replaceable
def logsigmoid(x: Tensor) -> Tensor:
    """Return `log(sigmoid(x))` for each element, without underflow."""
    return -softplus(-x)


@replaceable
def mish(x: Tensor) -> Tensor:
    """Apply the Mish activation, `x * tanh(softplus(x))`, to each element."""
    return x * tanh(softplus(x))


def glu(x: Tensor, dim: int = -1) -> Tensor:
    """Halve `x` along `dim`, whose size must be even, and return `first * sigmoid(second)`."""
    if x.shape[checked_dim(x, dim)] % 2:
        raise SetupError(f"glu cannot halve dimension {dim} of {shape_of(x)}, which is odd.")
    first, second = chunk(x, 2, dim)
    return first * sigmoid(second)


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """Return the softmax along `dim`, which is computed and returned in at least float32.

    Args:
        x: A floating tensor.
        dim: The dimension along which the results add up to 1.

    Raises:
        SetupError: `x` has no dimension `dim`.

    Example:
        >>> probabilities = ops.softmax(ops.zeros([4], "bf16"))
        >>> ops.dtype(probabilities), polymp.to_numpy(probabilities).tolist()
        ('float32', [0.25, 0.25, 0.25, 0.25])
    """
    return backend().kernels.softmax(upcast(x), checked_dim(x, dim))


def log_softmax(x: Tensor, dim: int = -1) -> Tensor:
    """Return the log-softmax along `dim`, which is computed and returned in at least float32.

    Args:
        x: A floating tensor.
        dim: The dimension to normalise over.

    Raises:
        SetupError: `x` has no dimension `dim`.
    """
    return backend().kernels.log_softmax(upcast(x), checked_dim(x, dim))


@replaceable
def _gelu_tanh(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
