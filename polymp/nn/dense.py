"""Linear layers, embeddings and convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from polymp import ops
from polymp.errors import check_choice, check_integer
from polymp.interfaces.types import Tensor
from polymp.nn import initial
from polymp.nn.module import Layer
from polymp.ops._checks import pair


class Linear(Layer):
    """A linear layer, whose weight is `[out_features, in_features]` on every backend.

    The weight and bias start from PyTorch's uniform distribution. The seed of `polymp.init` gives
    the same values on every backend.

    Args:
        in_features: The size of the input's last dimension.
        out_features: The size of the output's last dimension.
        bias: Whether to add a learned bias.
        dtype: The parameters' floating dtype; float32 by default.
        device: The parameters' device; this rank's by default.

    Raises:
        SetupError: A size is not a positive integer, or `dtype` is not floating. A call raises it
            for an input with another number of features.

    Example:
        >>> layer = nn.Linear(4, 3)
        >>> tuple(layer.weight.shape), tuple(layer(ops.ones([2, 4])).shape)
        ((3, 4), (2, 3))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: Any = None,
        device: str | None = None,
    ) -> None:
        super().__init__()
        check_integer("in_features", in_features)
        check_integer("out_features", out_features)
        self.in_features, self.out_features = in_features, out_features
        self.weight, self.bias = initial.weight_and_bias(
            (out_features, in_features), bias, dtype, device
        )

    def forward(self, x: Tensor) -> Tensor:
        return self._linear(x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"


class Embedding(Layer):
    """A table of learned vectors that are looked up by integer id.

    Args:
        num_embeddings: The number of rows, such as the size of a vocabulary.
        embedding_dim: The size of each row.
        padding_idx: A row that starts as zeros and gets no gradient. It may count from the end.
        init_std: The standard deviation of the normal distribution that the rows start from.
        dtype: The weight's floating dtype; float32 by default.
        device: The weight's device; this rank's by default.

    Raises:
        SetupError: A size is not a positive integer, `padding_idx` is out of range, or `dtype` is
            not floating. A call raises it for ids that are not integers or are out of range.

    Example:
        >>> table = nn.Embedding(10, 3, padding_idx=0)
        >>> polymp.to_numpy(table(polymp.tensor([0]))).tolist()
        [[0.0, 0.0, 0.0]]
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        init_std: float = 1.0,
        dtype: Any = None,
        device: str | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = padding_idx
        self.weight = initial.embedding(
            num_embeddings, embedding_dim, padding_idx, init_std, dtype, device
        )

    def forward(self, ids: Tensor) -> Tensor:
        return ops.embedding(ids, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


class _Convolution(Layer):
    _spatial_dims: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        dtype: Any = None,
        device: str | None = None,
    ) -> None:
        super().__init__()
        check_integer("in_channels", in_channels)
        check_integer("out_channels", out_channels)
        common = math.gcd(in_channels, out_channels)
        check_choice("groups", groups, (n for n in range(1, common + 1) if common % n == 0))
        self.stride, self.dilation = pair("stride", stride), pair("dilation", dilation)
        self.padding, self.groups = pair("padding", padding, 0), groups
        kernel = pair("kernel_size", kernel_size)[: self._spatial_dims]
        shape = (out_channels, in_channels // groups, *kernel)
        self.weight, self.bias = initial.weight_and_bias(shape, bias, dtype, device)


class Conv1d(_Convolution):
    """A one-dimensional convolution over inputs of shape `[batch, channels, length]`.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The length of the kernel.
        stride: The step between the kernel's positions.
        padding: The number of zeros to add at each end.
        dilation: The spacing between the kernel's elements.
        groups: The number of separate convolutions that the channels are divided into.
        bias: Whether to add a learned bias.
        dtype: The parameters' floating dtype; float32 by default.
        device: The parameters' device; this rank's by default.

    Raises:
        SetupError: A size is invalid, `groups` does not divide both channel counts, or `dtype` is
            not floating. A call raises it for an input with another number of channels.

    Example:
        >>> tuple(nn.Conv1d(3, 8, kernel_size=5)(ops.ones([2, 3, 20])).shape)
        (2, 8, 16)
    """

    _spatial_dims = 1

    def forward(self, x: Tensor) -> Tensor:
        geometry = self.stride[0], self.padding[0], self.dilation[0]
        return ops.conv1d(x, self.weight, self.bias, *geometry, self.groups)


class Conv2d(_Convolution):
    """A two-dimensional convolution over inputs of shape `[batch, channels, height, width]`.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The kernel's size. This and the next three are each one integer, or one for
            height and one for width.
        stride: The step between the kernel's positions.
        padding: The rows and columns of zeros to add on each side.
        dilation: The spacing between the kernel's elements.
        groups: The number of separate convolutions that the channels are divided into.
        bias: Whether to add a learned bias.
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

    def forward(self, x: Tensor) -> Tensor:
        geometry = self.stride, self.padding, self.dilation
        return ops.conv2d(x, self.weight, self.bias, *geometry, self.groups)
