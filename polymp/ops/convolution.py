"""Convolutions. Like the other products, they run in the precision in force."""

from __future__ import annotations

from typing import Literal, TypeAlias

from polymp.errors import SetupError, check_choice
from polymp.interfaces.types import Tensor
from polymp.numerics.policy import product
from polymp.ops import arranging, tensors
from polymp.ops._checks import Size, per_dim, resized, shape_of
from polymp.ops._replaceable import replaceable
from polymp.ops.indexing import take
from polymp.registry import backend

Padding: TypeAlias = Size | Literal["same", "valid"]
Sizes: TypeAlias = tuple[int, ...]


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve `[batch, channels, length]`, with the arguments of `conv2d`."""
    return convolve(1, x, weight, bias, stride, padding, dilation, groups)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve a batch of images, as PyTorch's `conv2d` does.

    Args:
        x: The input, of shape `[batch, channels, height, width]`.
        weight: The filters, of shape `[out, channels / groups, kernel height, kernel width]`.
        bias: A bias of shape `[out]`, or None.
        stride: The step between windows. Like the next two, it is one number or a pair.
        padding: How many zeros to add on each side. "same" keeps the size, and "valid" adds none.
        dilation: The step between a window's elements.
        groups: How many independent groups the channels are divided into.

    Raises:
        SetupError: The input's shape does not fit the weight, or `stride`, `padding` or
            `dilation` is out of range.

    Example:
        >>> y = ops.conv2d(ops.ones([1, 3, 8, 8]), ops.ones([4, 3, 3, 3]), stride=2, padding=1)
        >>> tuple(y.shape)
        (1, 4, 4, 4)
    """
    return convolve(2, x, weight, bias, stride, padding, dilation, groups)


def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve `[batch, channels, depth, height, width]`, with the arguments of `conv2d`."""
    return convolve(3, x, weight, bias, stride, padding, dilation, groups)


def convolve(
    dims: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Padding,
    dilation: Size,
    groups: int,
    padding_mode: arranging.PadMode = "constant",
) -> Tensor:
    """Convolve over `dims` spatial dimensions."""
    check_input(f"conv{dims}d", x, weight, dims, weight.shape[1] * groups)
    strides, gaps = per_dim("stride", stride, dims), per_dim("dilation", dilation, dims)
    sides = padded_sides(padding, shape_of(weight)[2:], strides, gaps)
    for size, kernel, gap, both in zip(x.shape[2:], weight.shape[2:], gaps, sides, strict=True):
        if size + sum(both) <= gap * (kernel - 1):
            raise SetupError(f"The filters {shape_of(weight)} do not fit into {shape_of(x)}.")
    if padding_mode != "constant" or any(before != after for before, after in sides):
        x = arranging.pad(x, [side for both in reversed(sides) for side in both], padding_mode)
        sides = [(0, 0)] * dims
    settings = strides, tuple(at for at, _ in sides), gaps, groups
    return product(lambda x, w, b: cross_correlate(x, w, b, *settings), x, weight, bias)


def padded_sides(
    padding: Padding, kernel: Sizes, stride: Sizes, dilation: Sizes
) -> list[tuple[int, int]]:
    """Return how much to add before and after each spatial dimension."""
    if not isinstance(padding, str):
        return [(each, each) for each in per_dim("padding", padding, len(kernel), 0)]
    check_choice("padding", padding, ("same", "valid"))
    if padding == "valid":
        return [(0, 0)] * len(kernel)
    if max(stride) > 1:
        raise SetupError(f'padding is "same", which needs a stride of 1, but got {stride}.')
    totals = (gap * (size - 1) for size, gap in zip(kernel, dilation, strict=True))
    return [(total // 2, total - total // 2) for total in totals]


def check_input(operator: str, x: Tensor, weight: Tensor, dims: int, channels: int) -> None:
    if not x.ndim == weight.ndim == dims + 2 or x.shape[1] != channels:
        sizes = "length" if dims == 1 else ", ".join(("depth", "height", "width")[-dims:])
        raise SetupError(
            f"{operator} got an input of shape {shape_of(x)}, but needs "
            f"[batch, {channels}, {sizes}] for its weight {shape_of(weight)}."
        )


def cross_correlate(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    """Convolve operands that are checked and cast."""
    if x.ndim == 5:
        return _conv3d(x, weight, bias, stride, padding, dilation, groups)
    if x.ndim == 3:
        rows = tensors.unsqueeze(x, 2), tensors.unsqueeze(weight, 2)
        geometry = (1, *stride), (0, *padding), (1, *dilation)
        return tensors.squeeze(cross_correlate(*rows, bias, *geometry, groups), 2)
    step, pad, gap = ((each[0], each[1]) for each in (stride, padding, dilation))
    return backend().kernels.conv2d(x, weight, bias, step, pad, gap, groups)


@replaceable
def _conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    """The depth within a window becomes more channels, and the windows become more images."""
    x, size = arranging.pad(x, (0, 0, 0, 0, padding[0], padding[0])), weight.shape[2]
    count = (x.shape[2] - dilation[0] * (size - 1) - 1) // stride[0] + 1
    slabs = take(x, 2, arranging.window_indices(count, size, stride[0], dilation[0]))
    windows = tensors.transpose(tensors.reshape(slabs, resized(x, 2, count, size)), 1, 2)
    images = tensors.flatten(tensors.flatten(windows, 2, 3), 0, 1)
    geometry = stride[1:], padding[1:], dilation[1:]
    y = cross_correlate(images, tensors.flatten(weight, 1, 2), bias, *geometry, groups)
    return tensors.transpose(tensors.reshape(y, resized(y, 0, x.shape[0], count)), 1, 2)
