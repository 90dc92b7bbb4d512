"""Linear layers and embeddings."""

from __future__ import annotations

from typing import Any

from polymp import ops
from polymp.errors import check_integer
from polymp.interfaces.types import Tensor
from polymp.nn import initial
from polymp.nn.module import Layer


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

    transposed = False
    """Whether the weight is stored as `[in_features, out_features]`."""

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
        shape = (in_features, out_features) if self.transposed else (out_features, in_features)
        self.weight, self.bias = initial.weight_and_bias(
            shape, bias, dtype, device, fan_in=in_features, outputs=out_features
        )

    def forward(self, x: Tensor) -> Tensor:
        weight = ops.transpose(self.weight, 0, 1) if self.transposed else self.weight
        return self._linear(x, weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"


class TransposedLinear(Linear):
    """A `Linear` whose weight is stored as `[in_features, out_features]`, like GPT-2's `Conv1D`.

    It takes the same arguments, and FP8 and `parallelize` treat it as any other linear layer.

    Example:
        >>> layer = nn.TransposedLinear(4, 3)
        >>> tuple(layer.weight.shape), tuple(layer(ops.ones([2, 4])).shape)
        ((4, 3), (2, 3))
    """

    transposed = True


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
