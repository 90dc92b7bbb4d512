"""Pooling over the last one, two or three dimensions. The batch dimension may be missing."""

from __future__ import annotations

from polymp.interfaces.types import Tensor
from polymp.ops._checks import Size as Size
from polymp.ops._windows import Windows, adaptive_largest, adaptive_mean


def max_pool1d(
    x: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Like `max_pool2d`, for `[batch, channels, length]`."""
    return Windows(x, 1, kernel_size, stride, padding, dilation, ceil_mode).largest()


def max_pool2d(
    x: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Return the largest value in each window of a batch of images.

    Args:
        x: A tensor of shape `[batch, channels, height, width]`.
        kernel_size: The window's size: one integer, or one for height and one for width.
        stride: The step between windows; `kernel_size` by default.
        padding: The rows and columns to add on each side. They never give the maximum.
        dilation: The step between a window's elements.
        ceil_mode: Keep a last window that reaches past the end.

    Raises:
        SetupError: `x` has another number of dimensions, or a size is invalid.

    Example:
        >>> image = ops.reshape(ops.arange(8, "float32"), (1, 1, 2, 4))
        >>> polymp.to_numpy(ops.max_pool2d(image, 2)).tolist()
        [[[[5.0, 7.0]]]]
    """
    return Windows(x, 2, kernel_size, stride, padding, dilation, ceil_mode).largest()


def max_pool3d(
    x: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Like `max_pool2d`, for `[batch, channels, depth, height, width]`."""
    return Windows(x, 3, kernel_size, stride, padding, dilation, ceil_mode).largest()


def avg_pool1d(
    x: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Like `avg_pool2d`, for `[batch, channels, length]`."""
    windows = Windows(x, 1, kernel_size, stride, padding, 1, ceil_mode)
    return windows.mean(count_include_pad, divisor_override)


def avg_pool2d(
    x: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Return the mean of each window of a batch of images.

    Args:
        x: A tensor of shape `[batch, channels, height, width]`.
        kernel_size: The window's size: one integer, or one for height and one for width.
        stride: The step between windows; `kernel_size` by default.
        padding: The rows and columns of zeros to add on each side.
        ceil_mode: Keep a last window that reaches past the end.
        count_include_pad: Whether the padding counts in the mean.
        divisor_override: Divide each window's sum by this, and not by its count.

    Raises:
        SetupError: `x` has another number of dimensions, or a size is invalid.

    Example:
        >>> polymp.to_numpy(ops.avg_pool2d(ops.ones([1, 1, 2, 2]), 2, padding=1)).tolist()
        [[[[0.25, 0.25], [0.25, 0.25]]]]
    """
    windows = Windows(x, 2, kernel_size, stride, padding, 1, ceil_mode)
    return windows.mean(count_include_pad, divisor_override)


def avg_pool3d(
    x: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Like `avg_pool2d`, for `[batch, channels, depth, height, width]`."""
    windows = Windows(x, 3, kernel_size, stride, padding, 1, ceil_mode)
    return windows.mean(count_include_pad, divisor_override)


def adaptive_avg_pool1d(x: Tensor, output_size: Size) -> Tensor:
    """Like `adaptive_avg_pool2d`, for `[batch, channels, length]`."""
    return adaptive_mean(x, 1, output_size)


def adaptive_avg_pool2d(x: Tensor, output_size: Size) -> Tensor:
    """Average a batch of images over windows that are chosen to give a fixed output size.

    Args:
        x: A tensor of shape `[batch, channels, height, width]`.
        output_size: The result's height and width: one integer for both, or two.

    Raises:
        SetupError: `x` has another number of dimensions, or `output_size` is invalid.

    Example:
        >>> tuple(ops.adaptive_avg_pool2d(ops.ones([2, 3, 7, 5]), 1).shape)
        (2, 3, 1, 1)
    """
    return adaptive_mean(x, 2, output_size)


def adaptive_avg_pool3d(x: Tensor, output_size: Size) -> Tensor:
    """Like `adaptive_avg_pool2d`, for `[batch, channels, depth, height, width]`."""
    return adaptive_mean(x, 3, output_size)


def adaptive_max_pool1d(x: Tensor, output_size: Size) -> Tensor:
    """Return the largest value in each of the windows of `adaptive_avg_pool1d`."""
    return adaptive_largest(x, 1, output_size)


def adaptive_max_pool2d(x: Tensor, output_size: Size) -> Tensor:
    """Return the largest value in each of the windows of `adaptive_avg_pool2d`."""
    return adaptive_largest(x, 2, output_size)


def adaptive_max_pool3d(x: Tensor, output_size: Size) -> Tensor:
    """Return the largest value in each of the windows of `adaptive_avg_pool3d`."""
    return adaptive_largest(x, 3, output_size)
