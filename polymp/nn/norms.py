"""Norms over a tensor's last dimensions. They run in float32 under any precision."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from polymp import ops
from polymp.distributed.mesh import current_mesh
from polymp.distributed.tensor_parallel import sums_gradient_over_sequence_ranks
from polymp.errors import check_integer, check_number
from polymp.interfaces.types import Tensor
from polymp.nn.initial import parameter
from polymp.nn.module import Layer
from polymp.ops.normalization import FLOAT32_EPS


class _FeatureNorm(Layer):
    """The base of the norms over trailing dimensions, whose parameters every tensor rank holds."""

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

    def _with_summed_gradient(self, weight: Tensor | None) -> Tensor | None:
        """Under sequence parallel each rank sees other positions, so their gradients are summed."""
        if weight is None:
            return None
        return sums_gradient_over_sequence_ranks(weight, self.group, self.sequence_parallel)


class LayerNorm(_FeatureNorm):
    """Layer normalisation with a learned weight and bias, computed in float32.

    Args:
        normalized_shape: The sizes of the trailing dimensions to normalise over.
        eps: Added to the variance.
        elementwise_affine: Whether the layer has any parameters.
        bias: Whether it has a bias beside the weight.
        sequence_parallel: Whether the input holds only this rank's positions, so that the
            parameters' gradients are summed over the tensor ranks. The mesh's setting by default.

    Raises:
        SetupError: A size is not a positive integer, or `eps` is negative. A call raises it for an
            input whose shape does not end in `normalized_shape`.

    Example:
        >>> print(polymp.to_numpy(nn.LayerNorm(2)(polymp.tensor([[1.0, 5.0]]))).round(3))
        [[-1.  1.]]
    """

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
        weight, bias = (
            self._with_summed_gradient(self.weight),
            self._with_summed_gradient(self.bias),
        )
        return ops.layer_norm(x, self.normalized_shape, weight, bias, self.eps)


class RMSNorm(_FeatureNorm):
    """Root-mean-square normalisation with a learned weight, computed in float32.

    Args:
        normalized_shape: The sizes of the trailing dimensions to normalise over.
        eps: Added to the mean square. The default is float32's machine epsilon.
        elementwise_affine: Whether the layer has a weight.
        sequence_parallel: Whether the input holds only this rank's positions, so that the weight's
            gradient is summed over the tensor ranks. The mesh's setting by default.

    Raises:
        SetupError: A size is not a positive integer, or `eps` is negative. A call raises it for an
            input whose shape does not end in `normalized_shape`.

    Example:
        >>> print(polymp.to_numpy(nn.RMSNorm(2)(polymp.tensor([[1.0, 7.0]]))).round(3))
        [[0.2 1.4]]
    """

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
        return ops.rms_norm(
            x, self.normalized_shape, self._with_summed_gradient(self.weight), self.eps
        )
