"""Every form of pooling, in terms of a backend's plain two-dimensional kernels."""

from __future__ import annotations

import math
from collections.abc import Callable

from polymp.errors import SetupError, check_integer
from polymp.interfaces.kernels import Pair
from polymp.interfaces.types import Tensor
from polymp.numerics.policy import upcast
from polymp.ops import arranging, tensors
from polymp.ops._checks import Size, per_dim, shape_of
from polymp.ops._promotion import cast_like
from polymp.ops.arithmetic import div
from polymp.ops.indexing import take
from polymp.ops.logic import clamp, minimum
from polymp.registry import backend

_SHAPES = {1: "length", 2: "height, width", 3: "depth, height, width"}


class Windows:
    """The windows that slide over the last `dims` dimensions of `x`."""

    def __init__(
        self,
        x: Tensor,
        dims: int,
        kernel_size: Size,
        stride: Size | None,
        padding: Size,
        dilation: Size,
        ceil_mode: bool,
    ) -> None:
        self._x, self._sizes = x, _spatial_sizes(x, dims)
        self._kernel = per_dim("kernel_size", kernel_size, dims)
        is_default = stride in (None, [], ())
        self._stride = self._kernel if is_default else per_dim("stride", stride or 0, dims)
        self._padding = per_dim("padding", padding, dims, 0)
        self._dilation = per_dim("dilation", dilation, dims)
        self._counts = [self._count(at, ceil_mode) for at in range(dims)]
        self._overhangs = [self._overhang(at) for at in range(dims)]

    def largest(self) -> Tensor:
        x, pool = self._x, backend().kernels.max_pool2d
        if max(self._dilation) == 1 and not any(self._overhangs):
            return _slide(pool, x, self._kernel, self._stride, self._padding)
        x, first = self._padded(-math.inf), x.ndim - len(self._sizes)
        if max(self._dilation) == 1:
            return _slide(pool, x, self._kernel, self._stride)
        each = zip(self._counts, self._kernel, self._stride, self._dilation, strict=True)
        for dim, geometry in enumerate(each, first):  # lay the windows out side by side
            x = take(x, dim, arranging.window_indices(*geometry))
        return _slide(pool, x, self._kernel, self._kernel)

    def mean(self, count_include_pad: bool, divisor: int | None) -> Tensor:
        pool, volume = backend().kernels.avg_pool2d, math.prod(self._kernel)
        if any(self._overhangs):
            means = _slide(pool, self._padded(0), self._kernel, self._stride)
        else:
            means = _slide(pool, self._x, self._kernel, self._stride, self._padding)
        if divisor is not None:
            check_integer("divisor_override", divisor)
            return means * (volume / divisor)
        # So far each sum was divided by the whole window's size.
        for at, size in enumerate(self._sizes):
            pad, dim = self._padding[at], means.ndim - len(self._sizes) + at
            if self._overhangs[at] or (pad and not count_include_pad):
                low, high = (-pad, size + pad) if count_include_pad else (0, size)
                starts = tensors.positions(means, dim) * self._stride[at] - pad
                counted = clamp(starts + self._kernel[at], max=high) - clamp(starts, low)
                means = upcast(means) * self._kernel[at] / cast_like(counted, upcast(means))
        return cast_like(means, self._x)

    def _span(self, at: int) -> int:
        return self._dilation[at] * (self._kernel[at] - 1) + 1

    def _count(self, at: int, ceil_mode: bool) -> int:
        size, step, pad = self._sizes[at], self._stride[at], self._padding[at]
        if 2 * pad > self._kernel[at]:
            raise SetupError(f"padding is {self._padding}, over half the kernel {self._kernel}.")
        count = (size + 2 * pad - self._span(at) + (step - 1) * ceil_mode) // step + 1
        if (count - 1) * step >= size + pad:  # no window starts in the padding at the end
            count -= 1
        if count < 1:
            raise SetupError(f"The window {self._kernel} does not fit into {shape_of(self._x)}.")
        return count

    def _overhang(self, at: int) -> int:
        """Return how far the last window reaches past the padding."""
        end = (self._counts[at] - 1) * self._stride[at] + self._span(at)
        return max(end - self._sizes[at] - 2 * self._padding[at], 0)

    def _padded(self, value: float) -> Tensor:
        each = zip(self._padding[::-1], self._overhangs[::-1], strict=True)
        sides = [side for pad, more in each for side in (pad, pad + more)]
        return arranging.pad(self._x, sides, value=value)


def adaptive_mean(x: Tensor, dims: int, output_size: Size) -> Tensor:
    _spatial_sizes(x, dims)
    counts, pool = per_dim("output_size", output_size, dims), backend().kernels.adaptive_avg_pool2d
    x = _on_planes(x, dims, lambda planes: pool(planes, _last_two(counts, 1)))
    if dims < 3:
        return x
    return _on_depth(x, lambda planes: pool(planes, (counts[0], planes.shape[3])))


def adaptive_largest(x: Tensor, dims: int, output_size: Size) -> Tensor:
    """Lay the windows out side by side, each filled up to one width with its last element."""
    sizes, widths = _spatial_sizes(x, dims), []
    for at, count in enumerate(per_dim("output_size", output_size, dims)):
        size, windows = sizes[at], tensors.unsqueeze(tensors.arange(count), 1)
        widths.append(size // count + (2 if size % count else 0))
        starts = div(windows * size, count, rounding_mode="floor")
        lasts = div((windows + 1) * size - 1, count, rounding_mode="floor")
        x = take(x, x.ndim - dims + at, minimum(starts + tensors.arange(widths[-1]), lasts))
    return _slide(backend().kernels.max_pool2d, x, tuple(widths), tuple(widths))


def _spatial_sizes(x: Tensor, dims: int) -> tuple[int, ...]:
    if x.ndim - dims not in (1, 2):
        raise SetupError(
            f"Pooling needs [batch, channels, {_SHAPES[dims]}], but got {shape_of(x)}."
        )
    return shape_of(x)[-dims:]


def _slide(
    pool: Callable[[Tensor, Pair, Pair, Pair], Tensor],
    x: Tensor,
    kernel: tuple[int, ...],
    stride: tuple[int, ...],
    padding: tuple[int, ...] = (0, 0, 0),
) -> Tensor:
    """Pool over height and width, and then over any depth."""
    plane = _last_two(kernel, 1), _last_two(stride, 1), _last_two(padding, 0)
    x = _on_planes(x, len(kernel), lambda planes: pool(planes, *plane))
    if len(kernel) < 3:
        return x
    return _on_depth(
        x, lambda planes: pool(planes, (kernel[0], 1), (stride[0], 1), (padding[0], 0))
    )


def _last_two(values: tuple[int, ...], neutral: int) -> Pair:
    return values[-2] if len(values) > 1 else neutral, values[-1]


def _on_planes(x: Tensor, dims: int, pool: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a kernel for images to the last two dimensions, or with `dims` 1 to the last."""
    kept = min(dims, 2)
    y = pool(tensors.reshape(x, [x.shape[0], -1, *_last_two(shape_of(x)[-kept:], 1)]))
    return tensors.reshape(y, shape_of(x)[:-kept] + shape_of(y)[-kept:])


def _on_depth(x: Tensor, pool: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a kernel for images with the depth as their height."""
    y = _on_planes(tensors.flatten(x, -2), 2, pool)
    return tensors.reshape(y, shape_of(y)[:-1] + shape_of(x)[-2:])
