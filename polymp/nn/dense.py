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
    """Its rows start from a normal distribution with the deviation `init_std`."""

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
    _dims: int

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
        kernel = pair("kernel_size", kernel_size)[: self._dims]
        shape = (out_channels, in_channels // groups, *kernel)
        self.weight, self.bias = initial.weight_and_bias(shape, bias, dtype, device)


class Conv1d(_Convolution):
    """A convolution over `[batch, channels, length]`."""

    _dims = 1

    def forward(self, x: Tensor) -> Tensor:
        geometry = self.stride[0], self.padding[0], self.dilation[0]
        return ops.conv1d(x, self.weight, self.bias, *geometry, self.groups)


class Conv2d(_Convolution):
    """A convolution over `[batch, channels, height, width]`."""

    _dims = 2

    def forward(self, x: Tensor) -> Tensor:
        geometry = self.stride, self.padding, self.dilation
        return ops.conv2d(x, self.weight, self.bias, *geometry, self.groups)
