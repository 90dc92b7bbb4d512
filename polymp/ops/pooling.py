"""Pooling over `[batch, channels, height, width]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from polymp.errors import SetupError
from polymp.interfaces.kernels import Pair
from polymp.interfaces.types import Tensor
from polymp.ops._checks import pair, shape_of
from polymp.registry import backend

Size: TypeAlias = int | Sequence[int]


def max_pool2d(
    x: Tensor, kernel_size: Size, stride: Size | None = None, padding: Size = 0
) -> Tensor:
    """Return the largest value in each window of a batch of images.

    Args:
        x: A tensor of shape `[batch, channels, height, width]`.
        kernel_size: The window's size: one integer, or one for height and one for width.
        stride: The step between windows; `kernel_size` by default.
        padding: The rows and columns to add on each side. They never give the maximum.

    Raises:
        SetupError: `x` does not have four dimensions, or a size is invalid.

    Example:
        >>> image = ops.reshape(ops.arange(8, "float32"), (1, 1, 2, 4))
        >>> polymp.to_numpy(ops.max_pool2d(image, 2)).tolist()
        [[[[5.0, 7.0]]]]
    """
    return backend().kernels.max_pool2d(
        _checked_images(x), *_window_sizes(kernel_size, stride, padding)
    )


def avg_pool2d(
    x: Tensor, kernel_size: Size, stride: Size | None = None, padding: Size = 0
) -> Tensor:
    """Return the mean of each window of a batch of images.

    Args:
        x: A tensor of shape `[batch, channels, height, width]`.
        kernel_size: The window's size: one integer, or one for height and one for width.
        stride: The step between windows; `kernel_size` by default.
        padding: The rows and columns of zeros to add on each side. They count in the mean.

    Raises:
        SetupError: `x` does not have four dimensions, or a size is invalid.

    Example:
        >>> polymp.to_numpy(ops.avg_pool2d(ops.ones([1, 1, 2, 2]), 2, padding=1)).tolist()
        [[[[0.25, 0.25], [0.25, 0.25]]]]
    """
    return backend().kernels.avg_pool2d(
        _checked_images(x), *_window_sizes(kernel_size, stride, padding)
    )


def adaptive_avg_pool2d(x: Tensor, output_size: Size) -> Tensor:
    """Average a batch of images over windows that are chosen to give a fixed output size.

    Args:
        x: A tensor of shape `[batch, channels, height, width]`.
        output_size: The result's height and width: one integer for both, or two.

    Raises:
        SetupError: `x` does not have four dimensions, or `output_size` is invalid.

    Example:
        >>> tuple(ops.adaptive_avg_pool2d(ops.ones([2, 3, 7, 5]), 1).shape)
        (2, 3, 1, 1)
    """
    return backend().kernels.adaptive_avg_pool2d(
        _checked_images(x), pair("output_size", output_size)
    )


def _checked_images(x: Tensor) -> Tensor:
    if x.ndim != 4:
        raise SetupError(f"Pooling needs [batch, channels, height, width], but got {shape_of(x)}.")
    return x


def _window_sizes(kernel_size: Size, stride: Size | None, padding: Size) -> tuple[Pair, Pair, Pair]:
    kernel = pair("kernel_size", kernel_size)
    return kernel, kernel if stride is None else pair("stride", stride), pair("padding", padding, 0)
