"""Kernels for a framework whose API follows PyTorch's.

The class takes the framework's top-level module, and calls its native function for every method,
the composed ones included. A backend overrides the methods where its framework differs.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from polymp.interfaces.kernels import Elementwise, Kernels, Pair, Reduction
from polymp.interfaces.types import Shape


class TorchLikeKernels(Kernels):
    """`Kernels` through the functions of `framework` and `framework.nn.functional`."""

    def __init__(self, framework: Any) -> None:
        self.framework, self.functional = framework, framework.nn.functional
        self._dropout = self.functional.dropout  # before anything stands in for it

    def autocast(self, device: str, dtype: str | None) -> AbstractContextManager[object]:
        native = dtype and getattr(self.framework, dtype)
        kind = device.partition(":")[0]
        context: AbstractContextManager[object] = self.framework.autocast(
            kind, dtype=native, enabled=dtype is not None, cache_enabled=False
        )
        return context

    def round_to(self, x: Any, dtype: str) -> Any:
        return x.to(getattr(self.framework, dtype)).to(self.framework.float32)

    def elementwise(self, name: Elementwise, x: Any) -> Any:
        return getattr(self.functional if name in ("relu", "silu") else self.framework, name)(x)

    def clamp(self, x: Any, low: float, high: float) -> Any:
        return self.framework.clip(x, low, high)

    def gelu(self, x: Any) -> Any:
        return self.functional.gelu(x)

    def reduce(self, name: Reduction, x: Any, dims: Sequence[int], keepdim: bool) -> Any:
        return getattr(self.framework, name)(x, list(dims), keepdim=keepdim)

    def argmax(self, x: Any, dim: int) -> Any:
        return self.framework.argmax(x, dim)

    def where(self, condition: Any, x: Any, y: Any) -> Any:
        return self.framework.where(condition, x, y)

    def arange(self, count: int, device: str) -> Any:
        return self.framework.arange(count, device=device)

    def reshape(self, x: Any, shape: Shape) -> Any:
        return x if tuple(x.shape) == tuple(shape) else self.framework.reshape(x, tuple(shape))

    def permute(self, x: Any, dims: Sequence[int]) -> Any:
        return x if list(dims) == sorted(dims) else self.framework.permute(x, tuple(dims))

    def expand(self, x: Any, shape: Shape) -> Any:
        return x.expand(tuple(shape))

    def narrow(self, x: Any, dim: int, start: int, length: int) -> Any:
        return self.framework.narrow(x, dim, start, length)

    def concat(self, tensors: Sequence[Any], dim: int) -> Any:
        return self.framework.concat(list(tensors), dim)

    def gather(self, x: Any, dim: int, index: Any) -> Any:
        return self.framework.gather(x, dim, index)

    def matmul(self, x: Any, y: Any) -> Any:
        return self.framework.matmul(x, y)

    def linear(self, x: Any, weight: Any, bias: Any) -> Any:
        return self.functional.linear(x, weight, bias)

    def embedding(self, ids: Any, weight: Any) -> Any:
        return self.functional.embedding(ids, weight)

    def conv2d(
        self,
        x: Any,
        weight: Any,
        bias: Any,
        stride: Pair,
        padding: Pair,
        dilation: Pair,
        groups: int,
    ) -> Any:
        return self.functional.conv2d(x, weight, bias, stride, padding, dilation, groups)

    def max_pool2d(self, x: Any, kernel: Pair, stride: Pair, padding: Pair) -> Any:
        return self.functional.max_pool2d(x, kernel, stride, padding)

    def avg_pool2d(self, x: Any, kernel: Pair, stride: Pair, padding: Pair) -> Any:
        return self.functional.avg_pool2d(x, kernel, stride, padding)

    def adaptive_avg_pool2d(self, x: Any, size: Pair) -> Any:
        return self.functional.adaptive_avg_pool2d(x, size)

    def softmax(self, x: Any, dim: int) -> Any:
        return self.functional.softmax(x, dim)

    def log_softmax(self, x: Any, dim: int) -> Any:
        return self.functional.log_softmax(x, dim)

    def cross_entropy(self, logits: Any, labels: Any) -> Any:
        return self.functional.cross_entropy(logits, labels, reduction="none")

    def layer_norm(self, x: Any, dims: int, eps: float) -> Any:
        return self.functional.layer_norm(x, tuple(x.shape[-dims:]), None, None, eps)

    def batch_norm(
        self,
        x: Any,
        running_mean: Any,
        running_var: Any,
        weight: Any,
        bias: Any,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Any:
        return self.functional.batch_norm(
            x, running_mean, running_var, weight, bias, training, momentum, eps
        )

    def dropout(self, x: Any, p: float) -> Any:
        return self._dropout(x, p)
