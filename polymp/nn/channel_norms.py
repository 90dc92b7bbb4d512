"""Norms of `[batch, channels, ...]`. They run in float32 under any precision."""

from __future__ import annotations

import numpy as np

from polymp import ops
from polymp.errors import SetupError, check_integer, check_number
from polymp.interfaces.types import Tensor
from polymp.nn.initial import parameter
from polymp.nn.module import Layer
from polymp.registry import backend


class _BatchNorm(Layer):
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None
    _input_ndims: tuple[int, ...]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        check_integer("num_features", num_features)
        check_number("eps", eps)
        check_number("momentum", momentum, 0, 1, bounds="[]")
        self.eps, self.momentum = eps, momentum
        self.weight, self.bias = _affine_parameters(num_features, affine)
        if not track_running_stats:
            self.running_mean = self.running_var = self.num_batches_tracked = None
            return
        self.register_buffer("running_mean", ops.zeros([num_features]))
        self.register_buffer("running_var", ops.ones([num_features]))
        self.register_buffer("num_batches_tracked", ops.zeros([], "int64"))

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim not in self._input_ndims:
            allowed = " or ".join(map(str, self._input_ndims))
            raise SetupError(
                f"{type(self).__name__} needs {allowed} dimensions, but got {tuple(x.shape)}."
            )
        state = self.running_mean, self.running_var, self.weight, self.bias
        uses_batch = self.training or self.running_mean is None
        result = ops.batch_norm(x, *state, uses_batch, self.momentum, self.eps)
        if self.training and self.num_batches_tracked is not None:
            backend().tensors.copy_(self.num_batches_tracked, self.num_batches_tracked + 1)
        return result


class BatchNorm1d(_BatchNorm):
    """Batch normalisation of `[batch, channels]` or `[batch, channels, length]` inputs.

    In training mode it uses the statistics of this rank's batch alone, and updates `running_mean`
    and `running_var`. In evaluation mode it uses those.

    Args:
        num_features: The number of channels.
        eps: Added to the variance.
        momentum: The weight of each new batch in the running statistics, as in PyTorch.
        affine: Whether the layer has a weight and a bias.
        track_running_stats: False keeps no statistics, and uses the batch's in both modes.

    Raises:
        SetupError: A setting is out of range. A call raises it for an input of another shape, and
            for a training batch with only one value for each channel.

    Example:
        >>> norm = nn.BatchNorm1d(1)
        >>> y = norm(polymp.tensor([[1.0], [3.0]]))
        >>> print(polymp.to_numpy(norm.running_mean).round(3))
        [0.2]
    """

    _input_ndims = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Batch normalisation of `[batch, channels, height, width]` inputs, as `BatchNorm1d` does."""

    _input_ndims = (4,)


class BatchNorm3d(_BatchNorm):
    """Batch normalisation of `[batch, channels, depth, height, width]`, as `BatchNorm1d` does."""

    _input_ndims = (5,)


class GroupNorm(Layer):
    """Normalises each group of a sample's channels, in the same way in both modes.

    Args:
        num_groups: The number of groups, which must divide `num_channels`.
        num_channels: The size of the input's dimension 1.
        eps: Added to the variance.
        affine: Whether the layer has a weight and a bias for each channel.

    Raises:
        SetupError: A setting is out of range. A call raises it for an input of another shape.

    Example:
        >>> tuple(nn.GroupNorm(2, 6)(ops.ones([1, 6, 4, 4])).shape)
        (1, 6, 4, 4)
    """

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        super().__init__()
        check_integer("num_groups", num_groups)
        check_integer("num_channels", num_channels)
        check_number("eps", eps)
        if num_channels % num_groups:
            raise SetupError(f"num_groups is {num_groups}; it must divide {num_channels} channels.")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight, self.bias = _affine_parameters(num_channels, affine)

    def forward(self, x: Tensor) -> Tensor:
        return ops.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}"


def _affine_parameters(channels: int, affine: bool) -> tuple[Tensor | None, Tensor | None]:
    return (parameter(np.ones(channels)), parameter(np.zeros(channels))) if affine else (None, None)
