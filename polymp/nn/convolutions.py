"""Convolutions, and transposed ones."""

from __future__ import annotations

import math
from typing import Any, Literal, TypeAlias, get_args

from polymp.errors import check_choice, check_integer
from polymp.interfaces.types import Tensor
from polymp.nn import initial
from polymp.nn.module import Layer
from polymp.ops._checks import Size, per_dim
from polymp.ops.arranging import PadMode
from polymp.ops.convolution import Padding, convolve, padded_sides
from polymp.ops.transposed_convolution import convolve_transposed

PaddingMode: TypeAlias = Literal["zeros", "reflect", "replicate", "circular"]


class _Convolution(Layer):
    _spatial_dims: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Padding = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: PaddingMode = "zeros",
        *,
        dtype: Any = None,
        device: str | None = None,
    ) -> None:
        super().__init__()
        _check_channels(in_channels, out_channels, groups)
        check_choice("padding_mode", padding_mode, get_args(PaddingMode))
        dims = self._spatial_dims
        kernel = per_dim("kernel_size", kernel_size, dims)
        self.stride = per_dim("stride", stride, dims)
        self.dilation = per_dim("dilation", dilation, dims)
        sides = padded_sides(padding, kernel, self.stride, self.dilation)
        self.padding: Padding = padding if isinstance(padding, str) else tuple(n for n, _ in sides)
        self.groups, self.padding_mode = groups, padding_mode
        shape = (out_channels, in_channels // groups, *kernel)
        self.weight, self.bias = initial.weight_and_bias(shape, bias, dtype, device)

    def forward(self, x: Tensor) -> Tensor:
        mode: PadMode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        geometry = self.stride, self.padding, self.dilation, self.groups
        return convolve(self._spatial_dims, x, self.weight, self.bias, *geometry, mode)


class Conv1d(_Convolution):
    """A convolution over inputs of shape `[batch, channels, length]`, with `Conv2d`'s arguments.

    Example:
        >>> tuple(nn.Conv1d(3, 8, kernel_size=5)(ops.ones([2, 3, 20])).shape)
        (2, 8, 16)
    """

    _spatial_dims = 1


class Conv2d(_Convolution):
    """A two-dimensional convolution over inputs of shape `[batch, channels, height, width]`.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The kernel's size. This and the next three are each one integer, or one for
            height and one for width.
        stride: The step between the kernel's positions.
        padding: The rows and columns to add on each side; or "same" or "valid".
        dilation: The spacing between the kernel's elements.
        groups: The number of separate convolutions that the channels are divided into.
        bias: Whether to add a learned bias.
        padding_mode: "zeros", or `ops.pad`'s "reflect", "replicate" or "circular".
        dtype: The parameters' floating dtype; float32 by default.
        device: The parameters' device; this rank's by default.

    Raises:
        SetupError: A size is invalid, `groups` does not divide both channel counts, or `dtype` is
            not floating. A call raises it for an input with another number of channels.

    Example:
        >>> layer = nn.Conv2d(3, 8, kernel_size=3, stride=2, padding=1)
        >>> tuple(layer(ops.ones([2, 3, 16, 16])).shape)
        (2, 8, 8, 8)
    """

    _spatial_dims = 2


class Conv3d(_Convolution):
    """A convolution over `[batch, channels, depth, height, width]`, with `Conv2d`'s arguments."""

    _spatial_dims = 3


class _TransposedConvolution(Layer):
    _spatial_dims: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
        *,
        dtype: Any = None,
        device: str | None = None,
    ) -> None:
        super().__init__()
        _check_channels(in_channels, out_channels, groups)
        dims, self.groups = self._spatial_dims, groups
        self.stride = per_dim("stride", stride, dims)
        self.padding = per_dim("padding", padding, dims, 0)
        self.output_padding = per_dim("output_padding", output_padding, dims, 0)
        self.dilation = per_dim("dilation", dilation, dims)
        shape = (in_channels, out_channels // groups, *per_dim("kernel_size", kernel_size, dims))
        self.weight, self.bias = initial.weight_and_bias(
            shape, bias, dtype, device, outputs=out_channels
        )

    def forward(self, x: Tensor) -> Tensor:
        geometry = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return convolve_transposed(self._spatial_dims, x, self.weight, self.bias, *geometry)


class ConvTranspose1d(_TransposedConvolution):
    """Like `ConvTranspose2d`, for inputs of shape `[batch, channels, length]`."""

    _spatial_dims = 1


class ConvTranspose2d(_TransposedConvolution):
    """A transposed convolution, which enlarges inputs of shape `[batch, channels, height, width]`.

    Its weight is `[in_channels, out_channels / groups, kernel height, kernel width]`. The arguments
    and errors that are not listed are those of `Conv2d`.

    Args:
        padding: How much to crop from each side of the result.
        output_padding: How much to add to its far side; less than `stride` or `dilation`.

    Example:
        >>> tuple(nn.ConvTranspose2d(8, 3, kernel_size=2, stride=2)(ops.ones([1, 8, 4, 4])).shape)
        (1, 3, 8, 8)
    """

    _spatial_dims = 2


class ConvTranspose3d(_TransposedConvolution):
    """Like `ConvTranspose2d`, for inputs of shape `[batch, channels, depth, height, width]`."""

    _spatial_dims = 3


def _check_channels(in_channels: int, out_channels: int, groups: int) -> None:
    check_integer("in_channels", in_channels)
    check_integer("out_channels", out_channels)
    common = math.gcd(in_channels, out_channels)
    check_choice("groups", groups, (n for n in range(1, common + 1) if common % n == 0))
