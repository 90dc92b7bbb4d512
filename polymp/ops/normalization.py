"""Norms, which run in float32 under any precision, and dropout."""

from __future__ import annotations

from collections.abc import Sequence

from polymp.distributed.mesh import current_mesh
from polymp.errors import SetupError, check_number
from polymp.interfaces.types import Tensor
from polymp.native.arrays import numel
from polymp.numerics.policy import upcast
from polymp.ops import arithmetic
from polymp.ops._checks import shape_of
from polymp.registry import backend

FLOAT32_EPS = 2.0**-23


def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise over the trailing dimensions, in float32."""
    dims = _trailing_dims("layer_norm", x, normalized_shape)
    return _affine(backend().kernels.layer_norm(upcast(x), len(dims), eps), weight, bias)


def rms_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float = FLOAT32_EPS,
) -> Tensor:
    """Divide by the root mean square over the trailing dimensions, in float32."""
    dims, x = _trailing_dims("rms_norm", x, normalized_shape), upcast(x)
    if (fused := backend().kernels.fused_rms_norm(x, len(dims), upcast(weight), eps)) is not None:
        return fused
    mean_square = arithmetic.mean(backend().kernels.elementwise("square", x), dims, True)
    return _affine(x * arithmetic.rsqrt(mean_square + eps), weight, None)


def batch_norm(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor,
    bias: Tensor,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Over dimension 1. In training it uses this rank's batch, and updates the statistics."""
    channels = weight.shape[0]
    if x.ndim < 2 or x.shape[1] != channels:
        raise SetupError(f"batch_norm needs [batch, {channels}, ...], but got {shape_of(x)}.")
    if training and numel(x) <= channels:
        raise SetupError(f"batch_norm cannot train on one value per channel: got {shape_of(x)}.")
    return backend().kernels.batch_norm(
        upcast(x), running_mean, running_var, weight, bias, training, momentum, eps
    )


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    """Zero each element with probability `p`, and scale the others by `1 / (1 - p)`."""
    check_number("p", p, 0, 1, bounds="[]")
    if not training or p == 0 or not current_mesh().random.drops:
        return x
    return x * 0 if p == 1 else backend().kernels.dropout(x, p)


def _trailing_dims(operator: str, x: Tensor, shape: int | Sequence[int]) -> range:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if shape_of(x)[-len(sizes) :] != sizes:
        raise SetupError(f"{operator} needs a shape that ends in {sizes}, but got {shape_of(x)}.")
    return range(x.ndim - len(sizes), x.ndim)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * upcast(weight)
    return x if bias is None else x + upcast(bias)
