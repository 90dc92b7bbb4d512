"""Pooling over `[batch, channels, height, width]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from polymp.errors import SetupError
from polymp.interfaces.kernels import Pair
from polymp.interfaces.types import Tensor
from polymp.ops._checks import pair, shape_of
from polymp.registry import backend

Size: TypeAlias = int | Sequence[int]


def max_pool2d(
    x: Tensor, kernel_size: Size, stride: Size | None = None, padding: Size = 0
) -> Tensor:
    """The stride is `kernel_size` by default."""
    return backend().kernels.max_pool2d(_image(x), *_window(kernel_size, stride, padding))


def avg_pool2d(
    x: Tensor, kernel_size: Size, stride: Size | None = None, padding: Size = 0
) -> Tensor:
    """The padding counts in the average."""
    return backend().kernels.avg_pool2d(_image(x), *_window(kernel_size, stride, padding))


def adaptive_avg_pool2d(x: Tensor, output_size: Size) -> Tensor:
    """Average an image down to `output_size`."""
    return backend().kernels.adaptive_avg_pool2d(_image(x), pair("output_size", output_size))


def _image(x: Tensor) -> Tensor:
    if x.ndim != 4:
        raise SetupError(f"Pooling needs [batch, channels, height, width], but got {shape_of(x)}.")
    return x


def _window(kernel_size: Size, stride: Size | None, padding: Size) -> tuple[Pair, Pair, Pair]:
    kernel = pair("kernel_size", kernel_size)
    return kernel, kernel if stride is None else pair("stride", stride), pair("padding", padding, 0)
