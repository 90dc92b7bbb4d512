"""Layers without weights: each applies one function of `polymp.ops`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from polymp import ops
from polymp.errors import check_number
from polymp.interfaces.types import Tensor
from polymp.nn.module import Module
from polymp.ops.losses import LossReduction
from polymp.ops.pooling import Size


class _Function(Module):
    def __init__(self, function: Callable[..., Tensor], **options: Any) -> None:
        super().__init__()
        self._function, self._options = function, options

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._function(*inputs, **self._options)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options.items())


class Identity(Module):
    """Returns its input."""

    def forward(self, x: Any) -> Any:
        return x


class Dropout(Module):
    """`ops.dropout`, in training mode only."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        check_number("p", p, 0, 1, bounds="[]")
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        return ops.dropout(x, self.p, self.training)


class ReLU(_Function):
    """`ops.relu` as a layer."""

    def __init__(self) -> None:
        super().__init__(ops.relu)


class SiLU(_Function):
    """`ops.silu` as a layer."""

    def __init__(self) -> None:
        super().__init__(ops.silu)


class Tanh(_Function):
    """`ops.tanh` as a layer."""

    def __init__(self) -> None:
        super().__init__(ops.tanh)


class Sigmoid(_Function):
    """`ops.sigmoid` as a layer."""

    def __init__(self) -> None:
        super().__init__(ops.sigmoid)


class GELU(_Function):
    """`ops.gelu` as a layer."""

    def __init__(self, approximate: Literal["none", "tanh"] = "none") -> None:
        super().__init__(ops.gelu, approximate=approximate)


class LeakyReLU(_Function):
    """`ops.leaky_relu` as a layer."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        super().__init__(ops.leaky_relu, negative_slope=negative_slope)


class Softmax(_Function):
    """`ops.softmax` as a layer."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__(ops.softmax, dim=dim)


class Flatten(_Function):
    """`ops.flatten` as a layer."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__(ops.flatten, start_dim=start_dim, end_dim=end_dim)


class MaxPool2d(_Function):
    """`ops.max_pool2d` as a layer."""

    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Size = 0) -> None:
        super().__init__(ops.max_pool2d, kernel_size=kernel_size, stride=stride, padding=padding)


class AvgPool2d(_Function):
    """`ops.avg_pool2d` as a layer."""

    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Size = 0) -> None:
        super().__init__(ops.avg_pool2d, kernel_size=kernel_size, stride=stride, padding=padding)


class AdaptiveAvgPool2d(_Function):
    """`ops.adaptive_avg_pool2d` as a layer."""

    def __init__(self, output_size: Size) -> None:
        super().__init__(ops.adaptive_avg_pool2d, output_size=output_size)


class MSELoss(_Function):
    """`ops.mse_loss` as a layer."""

    def __init__(self, *, reduction: LossReduction = "mean") -> None:
        super().__init__(ops.mse_loss, reduction=reduction)


class CrossEntropyLoss(_Function):
    """`ops.cross_entropy` as a layer."""

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        reduction: LossReduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(
            ops.cross_entropy,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
