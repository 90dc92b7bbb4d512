"""Primitives for computation. Each has PyTorch's meaning, and is differentiable."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, TypeAlias

from polymp.interfaces.types import Shape, Tensor

Pair: TypeAlias = tuple[int, int]
Elementwise: TypeAlias = Literal[
    "abs", "cos", "exp", "isfinite", "isnan", "log", "relu", "rsqrt", "sigmoid", "sign", "silu",
    "sin", "sqrt", "square", "tanh",
]  # fmt: skip
Reduction: TypeAlias = Literal["sum", "mean", "amax", "amin"]


@dataclass(frozen=True)
class OptimizerUpdate:
    """An optimizer's step for flat tensors that share their settings."""

    weights: Sequence[Tensor]
    gradients: Sequence[Tensor]
    """Still to be multiplied by `gradient_factor`. They may be overwritten."""
    moments: Sequence[Sequence[Tensor]]
    """For each weight, all of its own."""
    step: int
    """Counts these weights' updates, from 1."""
    lr: float
    weight_decay: float
    gradient_factor: float

    def each(self) -> Iterator[tuple[Tensor, Tensor, Sequence[Tensor]]]:
        """A weight, its gradient times the factor, and its moments."""
        factor = self.gradient_factor
        for weight, gradient, own in zip(self.weights, self.gradients, self.moments, strict=True):
            yield weight, gradient if factor == 1 else gradient * factor, own


class Kernels(ABC):
    """`polymp.ops` checks the arguments, makes dimensions non-negative and picks the precision."""

    @abstractmethod
    def autocast(self, device: str, dtype: str | None) -> AbstractContextManager[object]:
        """Run the framework's own products in `dtype`; None turns that off."""

    @abstractmethod
    def round_to(self, x: Tensor, dtype: str) -> Tensor:
        """A float32 tensor whose value, and whose gradient, are rounded to a half format."""

    @abstractmethod
    def elementwise(self, name: Elementwise, x: Tensor) -> Tensor: ...

    @abstractmethod
    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        """It may lose a NaN."""

    @abstractmethod
    def gelu(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def reduce(self, name: Reduction, x: Tensor, dims: Sequence[int], keepdim: bool) -> Tensor: ...

    @abstractmethod
    def argmax(self, x: Tensor, dim: int) -> Tensor: ...

    @abstractmethod
    def where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def arange(self, count: int, device: str) -> Tensor: ...

    @abstractmethod
    def reshape(self, x: Tensor, shape: Shape) -> Tensor: ...

    @abstractmethod
    def permute(self, x: Tensor, dims: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def expand(self, x: Tensor, shape: Shape) -> Tensor: ...

    @abstractmethod
    def narrow(self, x: Tensor, dim: int, start: int, length: int) -> Tensor: ...

    @abstractmethod
    def concat(self, tensors: Sequence[Tensor], dim: int) -> Tensor: ...

    @abstractmethod
    def gather(self, x: Tensor, dim: int, index: Tensor) -> Tensor: ...

    @abstractmethod
    def matmul(self, x: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    @abstractmethod
    def embedding(self, ids: Tensor, weight: Tensor) -> Tensor: ...

    @abstractmethod
    def conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Pair,
        padding: Pair,
        dilation: Pair,
        groups: int,
    ) -> Tensor: ...

    @abstractmethod
    def max_pool2d(self, x: Tensor, kernel: Pair, stride: Pair, padding: Pair) -> Tensor: ...

    @abstractmethod
    def avg_pool2d(self, x: Tensor, kernel: Pair, stride: Pair, padding: Pair) -> Tensor: ...

    @abstractmethod
    def adaptive_avg_pool2d(self, x: Tensor, size: Pair) -> Tensor: ...

    @abstractmethod
    def softmax(self, x: Tensor, dim: int) -> Tensor: ...

    @abstractmethod
    def log_softmax(self, x: Tensor, dim: int) -> Tensor: ...

    @abstractmethod
    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The loss of each row of `[rows, classes]` logits; every label is a class."""

    @abstractmethod
    def layer_norm(self, x: Tensor, dims: int, eps: float) -> Tensor:
        """Normalise over the last `dims` dimensions, with no weight."""

    @abstractmethod
    def batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor: ...

    @abstractmethod
    def dropout(self, x: Tensor, p: float) -> Tensor:
        """Each call draws a new mask from the stream that `Runtime.seed` seeds; 0 < p < 1."""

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
        """Attention over `[batch, heads, length, width]`, or None without a fused kernel."""
        return None

    def fused_rms_norm(
        self, x: Tensor, dims: int, weight: Tensor | None, eps: float
    ) -> Tensor | None:
        """Over the last `dims` dimensions, or None without a fused kernel."""
        return None

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Turn the pairs `x[..., i]` and `x[..., half + i]`. Tables are `[length, half]`."""
        half = cos.shape[-1]
        a, b = (self.narrow(x, x.ndim - 1, start, half) for start in (0, half))
        return self.concat([a * cos - b * sin, b * cos + a * sin], x.ndim - 1)

    @abstractmethod
    def sum_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """Of float32 tensors that have no `host_view`, as a float64 tensor of shape `[1]`."""

    def fused_adamw_(self, update: OptimizerUpdate, betas: tuple[float, float], eps: float) -> bool:
        """Update in place, or return False without a fused kernel."""
        return False
