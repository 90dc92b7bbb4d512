"""Norms, which run in float32 under any precision, and dropout."""

from __future__ import annotations

from collections.abc import Sequence

from polymp.distributed.mesh import current_mesh
from polymp.errors import SetupError, check_number
from polymp.interfaces.types import Tensor
from polymp.native.arrays import numel
from polymp.numerics.policy import upcast
from polymp.ops import arithmetic
from polymp.ops._checks import shape_of
from polymp.registry import backend

FLOAT32_EPS = 2.0**-23


def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise the trailing dimensions to mean 0 and variance 1, in at least float32.

    Args:
        x: A tensor whose shape ends in `normalized_shape`.
        normalized_shape: The sizes of the dimensions to normalise over.
        weight: A factor of shape `normalized_shape` for the result.
        bias: A term of shape `normalized_shape`, added last.
        eps: Added to the variance.

    Raises:
        SetupError: The shape of `x` does not end in `normalized_shape`.

    Example:
        >>> print(polymp.to_numpy(ops.layer_norm(polymp.tensor([[1.0, 5.0]]), 2)).round(3))
        [[-1.  1.]]
    """
    dims = _trailing_dims("layer_norm", x, normalized_shape)
    return _affine(backend().kernels.layer_norm(upcast(x), len(dims), eps), weight, bias)


def rms_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float = FLOAT32_EPS,
) -> Tensor:
    """Divide by the root mean square of the trailing dimensions, in at least float32.

    Args:
        x: A tensor whose shape ends in `normalized_shape`.
        normalized_shape: The sizes of the dimensions to normalise over.
        weight: A factor of shape `normalized_shape` for the result.
        eps: Added to the mean square. The default is float32's machine epsilon.

    Raises:
        SetupError: The shape of `x` does not end in `normalized_shape`.

    Example:
        >>> print(polymp.to_numpy(ops.rms_norm(polymp.tensor([[1.0, 7.0]]), 2)).round(3))
        [[0.2 1.4]]
    """
    dims, x = _trailing_dims("rms_norm", x, normalized_shape), upcast(x)
    if (fused := backend().kernels.fused_rms_norm(x, len(dims), upcast(weight), eps)) is not None:
        return fused
    mean_square = arithmetic.mean(backend().kernels.elementwise("square", x), dims, True)
    return _affine(x * arithmetic.rsqrt(mean_square + eps), weight, None)


def batch_norm(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor,
    bias: Tensor,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel over the batch and all other dimensions, in at least float32.

    Args:
        x: A tensor of shape `[batch, channels, ...]`.
        running_mean: The running mean of each channel.
        running_var: The running unbiased variance of each channel.
        weight: A factor for each channel.
        bias: A term for each channel, added last.
        training: Normalise with the statistics of this rank's batch, and update the running ones in
            place. Otherwise the running statistics are used.
        momentum: The weight of this batch in the running statistics, as in PyTorch.
        eps: Added to the variance.

    Raises:
        SetupError: Dimension 1 does not match `weight`, or a training batch has only one value for
            each channel.

    Example:
        >>> mean, variance = ops.zeros([1]), ops.ones([1])
        >>> x, weight, bias = polymp.tensor([[1.0], [3.0]]), ops.ones([1]), ops.zeros([1])
        >>> y = ops.batch_norm(x, mean, variance, weight, bias, training=True)
        >>> print(polymp.to_numpy(mean).round(3), polymp.to_numpy(variance).round(3))
        [0.2] [1.1]
    """
    channels = weight.shape[0]
    if x.ndim < 2 or x.shape[1] != channels:
        raise SetupError(f"batch_norm needs [batch, {channels}, ...], but got {shape_of(x)}.")
    if training and numel(x) <= channels:
        raise SetupError(f"batch_norm cannot train on one value per channel: got {shape_of(x)}.")
    return backend().kernels.batch_norm(
        upcast(x), running_mean, running_var, weight, bias, training, momentum, eps
    )


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each element with probability `p`, and scale the others by `1 / (1 - p)`.

    The mask comes from the framework's own generator, so it differs between backends.

    Args:
        x: A floating tensor.
        p: The probability of zeroing an element.
        training: If False, `x` is returned as it is.

    Raises:
        SetupError: `p` is not a number from 0 to 1.

    Example:
        >>> np.unique(polymp.to_numpy(ops.dropout(ops.ones([1000]), p=0.5))).tolist()
        [0.0, 2.0]
    """
    check_number("p", p, 0, 1, bounds="[]")
    if not training or p == 0 or not current_mesh().random.drops:
        return x
    return x * 0 if p == 1 else backend().kernels.dropout(x, p)


def _trailing_dims(operator: str, x: Tensor, shape: int | Sequence[int]) -> range:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if shape_of(x)[-len(sizes) :] != sizes:
        raise SetupError(f"{operator} needs a shape that ends in {sizes}, but got {shape_of(x)}.")
    return range(x.ndim - len(sizes), x.ndim)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * upcast(weight)
    return x if bias is None else x + upcast(bias)
