"""Paddle's operators, where their meaning or their signature is not PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import functional

from polymp.base.kernels import TorchLikeKernels
from polymp.interfaces.kernels import Elementwise, Kernels, OptimizerUpdate, Pair, Reduction
from polymp.interfaces.types import Shape
from polymp.support.cpu import cpu_flags
from polymp_paddle import host, private
from polymp_paddle.autograd import AUTOGRAD
from polymp_paddle.dropout import DROPOUT_FUNCTIONS
from polymp_paddle.replacements import REPLACEMENTS
from polymp_paddle.tensors import cast_values, place

# The CPU adds in order, so a long float32 sum loses its small terms: 1e-4 of a loss at 50k classes.
_LONG_SUM = 4096


class PaddleKernels(TorchLikeKernels):
    replacements = REPLACEMENTS

    def autocast(self, device: str, dtype: str | None) -> AbstractContextManager[object]:
        if device == "cpu":  # auto_cast only warns there
            return paddle.amp.auto_cast(enable=False)
        return paddle.amp.auto_cast(enable=dtype is not None, dtype=dtype or "float16")

    def dropout_functions(self) -> Sequence[tuple[object, str, Callable[..., Any]]]:
        return DROPOUT_FUNCTIONS

    def is_autocasting(self, device: str) -> bool:
        return device != "cpu" and paddle.is_autocast_enabled()

    def round_to(self, x: Tensor, dtype: str) -> Tensor:
        if dtype == "bfloat16":
            return x.astype(dtype).astype("float32")
        source = "float16" if x.dtype == paddle.float16 else x.dtype

        def rounded(values: Tensor) -> Tensor:
            return cast_values(values, dtype).astype("float32")

        if x.stop_gradient:
            return rounded(x)
        return AUTOGRAD.custom_gradient(x, rounded, lambda grad: rounded(grad).astype(source))

    def elementwise(self, name: Elementwise, x: Tensor) -> Tensor:
        return getattr(functional if name in ("relu", "silu", "sigmoid") else paddle, name)(x)

    def reduce(self, name: Reduction, x: Tensor, dims: Sequence[int], keepdim: bool) -> Tensor:
        is_long = math.prod(x.shape[dim] for dim in dims) > _LONG_SUM
        if (
            is_long
            and name in ("sum", "mean")
            and x.dtype == paddle.float32
            and x.place.is_cpu_place()
        ):
            return self.reduce(name, x.astype("float64"), dims, keepdim).astype("float32")
        return getattr(paddle, name)(x, axis=list(dims), keepdim=keepdim)

    def arange(self, count: int, device: str) -> Tensor:
        return paddle.arange(count, dtype="int64", device=place(device))

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        if 0 in shape:  # to Paddle's reshape, a 0 means "keep this size"
            return paddle.zeros(list(shape), x.dtype)
        return super().reshape(x, shape)

    def permute(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        return paddle.transpose(x, list(dims))

    def narrow(self, x: Tensor, dim: int, start: int, length: int) -> Tensor:
        return paddle.slice(x, [dim], [start], [start + length])

    def gather(self, x: Tensor, dim: int, index: Tensor) -> Tensor:
        return paddle.take_along_axis(x, index, dim, broadcast=False)

    def matmul(self, x: Tensor, y: Tensor) -> Tensor:
        return host.matmul(x, y)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        product = host.matmul(x, weight, transpose_y=True)
        return product if bias is None else product + bias

    def avg_pool2d(self, x: Tensor, kernel: Pair, stride: Pair, padding: Pair) -> Tensor:
        return functional.avg_pool2d(x, kernel, stride, padding, exclusive=False)

    log_softmax = Kernels.log_softmax  # the composed form, since Paddle's own clips at -64

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        # Paddle's own cross-entropy clips the loss at 64.
        shifted = logits - paddle.max(logits.detach(), axis=1, keepdim=True)
        chosen = paddle.index_sample(shifted, labels.unsqueeze(1)).squeeze(1)
        return paddle.log(self.reduce("sum", paddle.exp(shifted), [1], False)) - chosen

    def layer_norm(self, x: Tensor, dims: int, eps: float) -> Tensor:
        if eps > 1e-3:  # which Paddle's kernel refuses
            return Kernels.layer_norm(self, x, dims, eps)
        return super().layer_norm(x, dims, eps)

    def batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        if not training:
            return functional.batch_norm(x, running_mean, running_var, weight, bias, epsilon=eps)
        # With a momentum of 0 the kernel hands back the batch's own statistics. Its variance is
        # the biased one, where PyTorch keeps the unbiased.
        mean, variance = paddle.zeros_like(weight), paddle.ones_like(weight)
        result = functional.batch_norm(x, mean, variance, weight, bias, True, 0.0, eps)
        count = math.prod(x.shape) / x.shape[1]
        for running, new in (running_mean, mean), (running_var, variance * (count / (count - 1))):
            if running is not None:
                paddle.assign(running + (new - running) * momentum, private.alias(running))
        return result

    def fused_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        causal: bool,
        scale: float,
        bias: Tensor | None = None,
        dropout: float = 0.0,
    ) -> Tensor | None:
        if bias is not None or dropout:
            return None
        if host.supports(query, key, value):
            return host.attention([query, key, value], causal, scale)
        is_square = query.shape[2] == key.shape[2]
        if _has_flash_attention(query, value) and (is_square or not causal):
            return flash_attention(query, key, value, causal, scale)
        return None

    def fused_packed_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        starts: Tensor,
        window: int | None,
        scale: float,
        dropout: float,
    ) -> Tensor | None:
        if dropout or not host.supports(query, key, value):
            return None
        return host.attention([query, key, value], True, scale, starts, window)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if host.supports(x, cos, sin) and not paddle.is_grad_enabled():
            return host.rotate(x, cos, sin)
        return super().rotate(x, cos, sin)

    def fused_adamw_(self, update: OptimizerUpdate, betas: tuple[float, float], eps: float) -> bool:
        if self.tensors.device(update.weights[0]) == "cpu" and "avx512f" not in cpu_flags():
            return False  # Paddle's kernel is then not vectorised, and slower than NumPy
        private.adamw_(update, betas, eps)
        return True


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float
) -> Tensor:
    """Paddle takes `[batch, length, heads, width]`, and its flash kernel takes no scale."""
    scaled = query * (scale * query.shape[3] ** 0.5)
    operands = (x.transpose([0, 2, 1, 3]) for x in (scaled, key, value))
    result = functional.scaled_dot_product_attention(*operands, is_causal=causal, enable_gqa=True)
    return result.transpose([0, 2, 1, 3])


def _has_flash_attention(query: Tensor, value: Tensor) -> bool:
    """Otherwise Paddle may fall back on a softmax in half precision."""
    return (
        query.place.is_gpu_place()
        and query.dtype == value.dtype in (paddle.float16, paddle.bfloat16)
        and query.shape[3] == value.shape[3] in range(8, 257, 8)
        and paddle.device.cuda.get_device_capability(query.place.gpu_device_id()) >= (8, 0)
    )
