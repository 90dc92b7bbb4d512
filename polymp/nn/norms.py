"""Normalisation layers. They run in float32 under any precision."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from polymp import ops
from polymp.distributed.mesh import current_mesh
from polymp.distributed.tensor_parallel import shared_by_positions
from polymp.errors import SetupError, check_integer, check_number
from polymp.interfaces.types import Tensor
from polymp.nn.initial import parameter
from polymp.nn.module import Layer
from polymp.ops.normalization import FLOAT32_EPS
from polymp.registry import backend


class _FeatureNorm(Layer):
    """Under sequence parallel it expects this rank's positions, unless told otherwise."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float,
        affine: bool,
        sequence_parallel: bool | None,
    ) -> None:
        super().__init__()
        mesh = current_mesh()
        self.group = mesh.tp_group
        self.sequence_parallel = (
            mesh.sequence_parallel if sequence_parallel is None else sequence_parallel
        )
        check_number("eps", eps)
        self.normalized_shape = tuple(np.atleast_1d(normalized_shape).tolist())
        for size in self.normalized_shape:
            check_integer("normalized_shape", size)
        self.eps = eps
        self.weight = parameter(np.ones(self.normalized_shape)) if affine else None

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"

    def _shared(self, weight: Tensor | None) -> Tensor | None:
        if weight is None:
            return None
        return shared_by_positions(weight, self.group, self.sequence_parallel)


class LayerNorm(_FeatureNorm):
    """`ops.layer_norm`, with a weight and a bias."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        sequence_parallel: bool | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, sequence_parallel)
        has_bias = elementwise_affine and bias
        self.bias = parameter(np.zeros(self.normalized_shape)) if has_bias else None

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self._shared(self.weight), self._shared(self.bias)
        return ops.layer_norm(x, self.normalized_shape, weight, bias, self.eps)


class RMSNorm(_FeatureNorm):
    """`ops.rms_norm`, with a weight."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = FLOAT32_EPS,
        elementwise_affine: bool = True,
        *,
        sequence_parallel: bool | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, sequence_parallel)

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.normalized_shape, self._shared(self.weight), self.eps)


class _BatchNorm(Layer):
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor | None
    _ndims: tuple[int, ...]

    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__()
        check_integer("num_features", num_features)
        check_number("eps", eps)
        check_number("momentum", momentum, 0, 1, bounds="[]")
        self.eps, self.momentum = eps, momentum
        self.weight = parameter(np.ones(num_features))
        self.bias = parameter(np.zeros(num_features))
        self.register_buffer("running_mean", ops.zeros([num_features]))
        self.register_buffer("running_var", ops.ones([num_features]))
        self.register_buffer("num_batches_tracked", ops.zeros([], "int64"))

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim not in self._ndims:
            allowed = " or ".join(map(str, self._ndims))
            raise SetupError(
                f"{type(self).__name__} needs {allowed} dimensions, but got {tuple(x.shape)}."
            )
        state = self.running_mean, self.running_var, self.weight, self.bias
        result = ops.batch_norm(x, *state, self.training, self.momentum, self.eps)
        if self.training and self.num_batches_tracked is not None:
            backend().tensors.copy_(self.num_batches_tracked, self.num_batches_tracked + 1)
        return result


class BatchNorm1d(_BatchNorm):
    """Over `[batch, channels]` or `[batch, channels, length]`, with this rank's statistics."""

    _ndims = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Over `[batch, channels, height, width]`, with this rank's statistics."""

    _ndims = (4,)
