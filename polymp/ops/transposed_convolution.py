"""Transposed convolutions. Like the other products, they run in the precision in force."""

from __future__ import annotations

from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.numerics.policy import product
from polymp.ops import arranging, tensors
from polymp.ops._checks import Size, per_dim, shape_of
from polymp.ops._replaceable import replaceable
from polymp.ops.convolution import Sizes, check_input, cross_correlate


def conv_transpose1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    """Like `conv_transpose2d`, for `[batch, channels, length]`."""
    return convolve_transposed(
        1, x, weight, bias, stride, padding, output_padding, groups, dilation
    )


def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    """Spread each pixel over a window, as the gradient of `conv2d` does, which enlarges an image.

    Args:
        x: The input, of shape `[batch, channels, height, width]`.
        weight: The filters, of shape `[channels, out / groups, kernel height, kernel width]`.
        bias: A bias of shape `[out]`, or None.
        stride: The step between windows. Like the other sizes, it is one number or a pair.
        padding: How much to crop from each side of the result.
        output_padding: How much to add to its far side; less than `stride` or `dilation`.
        groups: How many independent groups the channels are divided into.
        dilation: The step between a window's elements.

    Raises:
        SetupError: The input's shape does not fit the weight, or a size is out of range.

    Example:
        >>> y = ops.conv_transpose2d(ops.ones([1, 3, 4, 4]), ops.ones([3, 5, 2, 2]), stride=2)
        >>> tuple(y.shape)
        (1, 5, 8, 8)
    """
    return convolve_transposed(
        2, x, weight, bias, stride, padding, output_padding, groups, dilation
    )


def conv_transpose3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    """Like `conv_transpose2d`, for `[batch, channels, depth, height, width]`."""
    return convolve_transposed(
        3, x, weight, bias, stride, padding, output_padding, groups, dilation
    )


def convolve_transposed(
    dims: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size,
    output_padding: Size,
    groups: int,
    dilation: Size,
) -> Tensor:
    """Apply a transposed convolution over `dims` spatial dimensions."""
    check_input(f"conv_transpose{dims}d", x, weight, dims, weight.shape[0])
    strides, gaps = per_dim("stride", stride, dims), per_dim("dilation", dilation, dims)
    crops = per_dim("padding", padding, dims, 0)
    extras = per_dim("output_padding", output_padding, dims, 0)
    for at, (size, kernel) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        if extras[at] >= max(strides[at], gaps[at]):
            raise SetupError(f"output_padding is {extras}; it must be below stride or dilation.")
        if (size - 1) * strides[at] + gaps[at] * (kernel - 1) + extras[at] < 2 * crops[at]:
            raise SetupError(f"padding is {crops}, which leaves nothing of {shape_of(x)}.")
    if dims == 1:
        x, weight = tensors.unsqueeze(x, 2), tensors.unsqueeze(weight, 2)
        strides, crops, extras, gaps = (1, *strides), (0, *crops), (0, *extras), (1, *gaps)
    settings = strides, crops, extras, groups, gaps
    y = product(lambda x, w, b: _conv_transpose(x, w, b, *settings), x, weight, bias)
    return tensors.squeeze(y, 2) if dims == 1 else y


@replaceable
def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    """Put zeros between the input's elements, and convolve with the mirrored filters."""
    inputs, outputs, *kernel = weight.shape
    for at, step in enumerate(stride):
        later = [0, 0] * (len(kernel) - 1 - at)
        spaced = arranging.pad(tensors.unsqueeze(x, at + 3), [*later, 0, step - 1])
        before = dilation[at] * (kernel[at] - 1) - padding[at]
        sides = before, before + output_padding[at] - (step - 1)
        x = tensors.flatten(spaced, at + 2, at + 3)
        for limit in max, min:  # extend first, since a crop may reach into the extension
            x = arranging.pad(x, [*later, *(limit(side, 0) for side in sides)])
    grouped = tensors.reshape(weight, [groups, inputs // groups, outputs, -1])
    mirrored = tensors.transpose(arranging.flip(grouped, 3), 1, 2)
    filters = tensors.reshape(mirrored, [groups * outputs, inputs // groups, *kernel])
    return cross_correlate(
        x, filters, bias, (1,) * len(kernel), (0,) * len(kernel), dilation, groups
    )
