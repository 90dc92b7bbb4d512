"""Elementwise functions, activations and reductions.

The elementwise functions that have floating results compute on integers and booleans as float32.
"""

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
    """Return the absolute value of each element."""
    return backend().kernels.elementwise("abs", x)


def exp(x: Tensor) -> Tensor:
    """Return e to the power of each element."""
    return _floating_elementwise("exp", x)


def log(x: Tensor) -> Tensor:
    """Return the natural logarithm of each element."""
    return _floating_elementwise("log", x)


def sqrt(x: Tensor) -> Tensor:
    """Return the square root of each element."""
    return _floating_elementwise("sqrt", x)


def rsqrt(x: Tensor) -> Tensor:
    """Return `1 / sqrt(x)` for each element."""
    return _floating_elementwise("rsqrt", x)


def sin(x: Tensor) -> Tensor:
    """Return the sine of each element, an angle in radians."""
    return _floating_elementwise("sin", x)


def cos(x: Tensor) -> Tensor:
    """Return the cosine of each element, an angle in radians."""
    return _floating_elementwise("cos", x)


def tanh(x: Tensor) -> Tensor:
    """Return the hyperbolic tangent of each element."""
    return _floating_elementwise("tanh", x)


def sigmoid(x: Tensor) -> Tensor:
    """Return the logistic sigmoid, `1 / (1 + exp(-x))`, of each element."""
    return _floating_elementwise("sigmoid", x)


def relu(x: Tensor) -> Tensor:
    """Apply the ReLU activation, `max(x, 0)`, to each element."""
    return _floating_elementwise("relu", x)


def silu(x: Tensor) -> Tensor:
    """Apply the SiLU activation, `x * sigmoid(x)`, to each element."""
    return _floating_elementwise("silu", x)


def isfinite(x: Tensor) -> Tensor:
    """Return a boolean tensor that is True where `x` is neither infinite nor NaN."""
    return _floating_elementwise("isfinite", x)


def isnan(x: Tensor) -> Tensor:
    """Return a boolean tensor that is True where `x` is NaN."""
    return _floating_elementwise("isnan", x)


def gelu(x: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """Apply the GELU activation to each element.

    Args:
        x: A floating tensor.
        approximate: "none" for the exact form, or "tanh" for the approximation that GPT-2 uses.

    Raises:
        SetupError: `approximate` is neither of these.
    """
    check_choice("approximate", approximate, ("none", "tanh"))
    if approximate == "none":
        return backend().kernels.gelu(x)
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """Keep the positive elements of `x`, and multiply the others by `negative_slope`."""
    return where(x > 0, x, x * negative_slope)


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


def where(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    """Take elements from `x` where `condition` is True, and from `y` elsewhere.

    The result is floating if either operand is. It keeps the dtype of the tensors of that kind if
    they have just one. Otherwise it is int64 or float32, or float64 if an operand is.

    Args:
        condition: A boolean tensor.
        x: A number, or a tensor that broadcasts with `condition` and `y`.
        y: A number, or a tensor that broadcasts with `condition` and `x`.

    Example:
        >>> x = ops.arange(4)
        >>> polymp.to_numpy(ops.where(x < 2, x, 0.5)).tolist()
        [0.0, 1.0, 0.5, 0.5]
    """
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
    """Limit each element to the range from `min` to `max`, and leave a NaN as it is.

    Args:
        x: The tensor to limit.
        min: The lower bound, or None for no bound.
        max: The upper bound, or None for no bound.

    Example:
        >>> x = polymp.tensor([-3.0, 0.5, 3.0, np.nan])
        >>> polymp.to_numpy(ops.clamp(x, -1.0, 1.0)).tolist()
        [-1.0, 0.5, 1.0, nan]
    """
    x = x if min is None else where(x < min, min, x)
    return x if max is None else where(-x < -max, max, x)  # on OneFlow, NaN > 0 is true


def sum(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return the sum over the given dimensions, or over all of them.

    Args:
        x: Any tensor. Half precision is summed as float32, and booleans and integers as int64.
        dim: One dimension, several, or None for all.
        keepdim: Keep each reduced dimension, with size 1.

    Raises:
        SetupError: `x` has no dimension `dim`.

    Example:
        >>> mask = polymp.tensor([[True, False, True], [False, False, True]])
        >>> polymp.to_numpy(ops.sum(mask, dim=1, keepdim=True)).tolist()
        [[2], [1]]
    """
    counted = upcast(x) if is_floating(x) else backend().tensors.cast(x, "int64")
    return _reduce("sum", counted, dim, keepdim)


def mean(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return the mean over the given dimensions, or over all of them.

    Args:
        x: Any tensor. Half precision, booleans and integers are averaged as float32.
        dim: One dimension, several, or None for all.
        keepdim: Keep each reduced dimension, with size 1.

    Raises:
        SetupError: `x` has no dimension `dim`.

    Example:
        >>> polymp.to_numpy(ops.mean(ops.arange(4))).item()
        1.5
    """
    return _reduce("mean", upcast(_as_floating(x)), dim, keepdim)


def amax(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return the largest values over the given dimensions, or over all of them.

    Args:
        x: The tensor to reduce.
        dim: One dimension, several, or None for all.
        keepdim: Keep each reduced dimension, with size 1.

    Raises:
        SetupError: `x` has no dimension `dim`.
    """
    return _reduce("amax", x, dim, keepdim)


def amin(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return the smallest values over the given dimensions, or over all of them.

    Args:
        x: The tensor to reduce.
        dim: One dimension, several, or None for all.
        keepdim: Keep each reduced dimension, with size 1.

    Raises:
        SetupError: `x` has no dimension `dim`.
    """
    return _reduce("amin", x, dim, keepdim)


def argmax(x: Tensor, dim: int = -1) -> Tensor:
    """Return the index of the largest value along `dim`.

    Args:
        x: The tensor to search.
        dim: The dimension to search. Unlike in PyTorch, the default is the last one, and not the
            flattened tensor.

    Raises:
        SetupError: `x` has no dimension `dim`.

    Example:
        >>> polymp.to_numpy(ops.argmax(polymp.tensor([[0.1, 0.9], [0.7, 0.3]]))).tolist()
        [1, 0]
    """
    return backend().kernels.argmax(x, checked_dim(x, dim))


def _as_floating(x: Tensor) -> Tensor:
    return x if is_floating(x) else backend().tensors.cast(x, "float32")


def _floating_elementwise(name: Elementwise, x: Tensor) -> Tensor:
    return backend().kernels.elementwise(name, _as_floating(x))


def _reduce(name: Reduction, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    if x.ndim == 0:
        return x
    dims = range(x.ndim) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    return backend().kernels.reduce(name, x, [checked_dim(x, each) for each in dims], keepdim)
