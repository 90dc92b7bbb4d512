"""Norms, which run in float32 under any precision, and dropout."""

from __future__ import annotations

from collections.abc import Sequence

from polymp.errors import SetupError, check_choice, check_integer
from polymp.interfaces.types import Tensor
from polymp.native.arrays import numel
from polymp.numerics.policy import upcast
from polymp.ops import elementwise, random, reductions, tensors
from polymp.ops._checks import shape_of
from polymp.ops._replaceable import replaceable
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
    mean_square = reductions.mean(backend().kernels.elementwise("square", x), dims, True)
    return _affine(x * elementwise.rsqrt(mean_square + eps), weight, None)


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    correction: int = 1,
) -> Tensor:
    """Normalise each channel over the batch and all other dimensions, in at least float32.

    Args:
        x: A tensor of shape `[batch, channels, ...]`.
        running_mean: The running mean of each channel. In training, it and the next may be None.
        running_var: The running variance of each channel.
        weight: A factor for each channel.
        bias: A term for each channel, added last.
        training: Normalise with the statistics of this rank's batch, and update the running ones in
            place. Otherwise the running statistics are used.
        momentum: The weight of this batch in the running statistics, as in PyTorch.
        eps: Added to the variance.
        correction: 1 keeps the unbiased variance, as PyTorch does. 0 keeps the biased one, and
            returns a training batch of one value for each channel as it is, as Paddle does.

    Raises:
        SetupError: Dimension 1 does not match the other tensors, or with `correction=1` a training
            batch has only one value for each channel.

    Example:
        >>> mean, variance = ops.zeros([1]), ops.ones([1])
        >>> x, weight, bias = polymp.tensor([[1.0], [3.0]]), ops.ones([1]), ops.zeros([1])
        >>> y = ops.batch_norm(x, mean, variance, weight, bias, training=True)
        >>> print(polymp.to_numpy(mean).round(3), polymp.to_numpy(variance).round(3))
        [0.2] [1.1]
    """
    channels = _checked_channels("batch_norm", x, running_mean, running_var, weight, bias)
    if (running_mean is None or running_var is None) and not training:
        raise SetupError("batch_norm needs running statistics unless training is True.")
    check_choice("correction", correction, (0, 1))
    if training and numel(x) <= channels:
        if not correction:
            return upcast(x)
        raise SetupError(f"batch_norm cannot train on one value per channel: got {shape_of(x)}.")
    x = upcast(x)
    weight = tensors.filled_like(x, [channels], 1) if weight is None else weight
    bias = tensors.filled_like(x, [channels], 0) if bias is None else bias
    kernel = backend().kernels.batch_norm
    if correction or not training or running_var is None:
        return kernel(x, running_mean, running_var, weight, bias, training, momentum, eps)
    share = 1 - channels / numel(x)  # of the unbiased variance, which is what every kernel keeps
    if backend().runtime.is_tracing():
        # In a graph only the kernel can write. Shrinking x around its mean changes no output.
        mean = reductions.mean(tensors.detach(x), [0, *range(2, x.ndim)], True)
        x = x * share**0.5 + mean * (1 - share**0.5)
        return kernel(x, running_mean, running_var, weight, bias, True, momentum, eps * share)
    unbiased = running_var / share
    result = kernel(x, running_mean, unbiased, weight, bias, True, momentum, eps)
    backend().tensors.copy_(running_var, unbiased * share)
    return result


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each group of a sample's channels to mean 0 and variance 1, in at least float32.

    Args:
        x: A tensor of shape `[batch, channels, ...]`.
        num_groups: The number of groups. With one for each channel, this is instance norm.
        weight: A factor for each channel.
        bias: A term for each channel, added last.
        eps: Added to the variance.

    Raises:
        SetupError: `num_groups` does not divide the channels, or they do not match `weight`.

    Example:
        >>> x = polymp.tensor([[1.0, 5.0, 2.0, 0.0]])
        >>> print(polymp.to_numpy(ops.group_norm(x, 2)).round(3))
        [[-1.  1.  1. -1.]]
    """
    check_integer("num_groups", num_groups)
    if _checked_channels("group_norm", x, weight, bias) % num_groups:
        raise SetupError(f"num_groups is {num_groups}, and must divide dim 1 of {shape_of(x)}.")
    return _group_norm(upcast(x), num_groups, upcast(weight), upcast(bias), eps)


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each element with probability `p`, and scale the others by `1 / (1 - p)`.

    The mask comes from the framework's own generator, so it differs between backends, unless a
    trainer has `same_dropout`.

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
    return random.dropped(x, p, training)


@replaceable
def _group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    def by_channel(vector: Tensor | None) -> Tensor | None:
        return None if vector is None else tensors.reshape(vector, [-1, *[1] * (x.ndim - 2)])

    grouped = tensors.reshape(x, [x.shape[0], groups, -1])
    normalized = tensors.reshape(backend().kernels.layer_norm(grouped, 1, eps), x.shape)
    return _affine(normalized, by_channel(weight), by_channel(bias))


def _checked_channels(operator: str, x: Tensor, *vectors: Tensor | None) -> int:
    sizes = [each.shape[0] for each in vectors if each is not None]
    if x.ndim < 2 or any(size != x.shape[1] for size in sizes):
        channels = sizes[0] if sizes else "channels"
        raise SetupError(f"{operator} needs [batch, {channels}, ...], but got {shape_of(x)}.")
    return x.shape[1]


def _trailing_dims(operator: str, x: Tensor, shape: int | Sequence[int]) -> range:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if shape_of(x)[-len(sizes) :] != sizes:
        raise SetupError(f"{operator} needs a shape that ends in {sizes}, but got {shape_of(x)}.")
    return range(x.ndim - len(sizes), x.ndim)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * upcast(weight)
    return x if bias is None else x + upcast(bias)
