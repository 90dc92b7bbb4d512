"""Rules for convolutions, pooling and resizing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from polymp.porting.capture.emitter import NoRule
from polymp.porting.capture.graph import Variable
from polymp.porting.capture.sizes import Number, Symbolic, computed
from polymp_paddle.pir.emitter import Emitter, Ints
from polymp_paddle.pir.rules.shapes import padded
from polymp_paddle.pir.rules.table import rule

Sides = list[tuple[Number, Number]]


def channels_first(
    emit: Emitter, x: Variable, data_format: str, function: Callable[[Variable], Variable]
) -> Variable:
    """Apply a function of `[batch, channels, ...]` to a tensor in any of Paddle's layouts."""
    if not data_format.endswith("C") or x.ndim < 3:
        return function(x)
    order = [0, x.ndim - 1, *range(1, x.ndim - 1)]
    turned = emit.permute(x, order, into=Variable(tuple(x.shape[dim] for dim in order), x.dtype))
    return emit.permute(function(turned), [0, *range(2, x.ndim), 1])


def _sides(
    x: Variable, kernel: Sequence[int], strides: Ints, paddings: Ints, algorithm: str
) -> Sides:
    if algorithm == "SAME":  # the odd row goes at the end
        each = zip(x.shape[2:], kernel, strides, strict=True)
        totals = [
            k - 1 if s == 1 else computed("max", k - 1 - computed("%", n - 1, s), 0)
            for n, k, s in each
        ]
        return [(total // 2, total - total // 2) for total in totals]
    if algorithm == "VALID":
        return [(0, 0)] * len(kernel)
    step = len(paddings) // len(kernel)
    return list(zip(paddings[::step], paddings[step - 1 :: step], strict=True))


def _is_even(sides: Sides) -> bool:
    return all(isinstance(before, int) and before == after for before, after in sides)


@rule("conv2d depthwise_conv2d conv3d")
def conv(
    emit: Emitter, x: Variable, weight: Variable, *, strides: Ints, paddings: Ints,
    padding_algorithm: str, dilations: Ints, groups: int, data_format: str,
) -> Variable:  # fmt: skip
    def run(x: Variable) -> Any:
        sides = _sides(x, weight.shape[2:], strides, paddings, padding_algorithm)
        own = [before if _is_even(sides) else 0 for before, _ in sides]
        spacing = 1 if padding_algorithm == "SAME" else dilations
        x = x if _is_even(sides) else padded(emit, x, sides)
        return emit.function(f"conv{len(own)}d", x, weight, None, strides, own, spacing, groups)

    return channels_first(emit, x, data_format, run)


@rule("conv2d_transpose depthwise_conv2d_transpose conv3d_transpose")
def conv_transpose(
    emit: Emitter, x: Variable, weight: Variable, size: Ints | None = None, *, strides: Ints,
    paddings: Ints, output_padding: Ints, padding_algorithm: str, dilations: Ints, groups: int,
    data_format: str, output_size: Ints | None = None,
) -> Variable:  # fmt: skip
    def run(x: Variable) -> Any:
        kernel = weight.shape[2:]
        sides = _sides(x, kernel, strides, paddings, padding_algorithm)
        if padding_algorithm == "SAME" or not _is_even(sides):
            raise NoRule
        own, extra = [before for before, _ in sides], output_padding or 0
        if wanted := size or output_size:
            each = zip(wanted, x.shape[2:], strides, own, dilations, kernel, strict=True)
            extra = [new - ((n - 1) * s - 2 * p + d * (k - 1) + 1) for new, n, s, p, d, k in each]
        name = f"conv_transpose{len(own)}d"
        return emit.function(name, x, weight, None, strides, own, extra, groups, dilations)

    return channels_first(emit, x, data_format, run)


@rule("deformable_conv")
def deformable_conv(
    emit: Emitter, x: Variable, offsets: Variable, weight: Variable, mask: Variable | None, *,
    strides: Ints, paddings: Ints, dilations: Ints, deformable_groups: int, groups: int,
) -> Variable:  # fmt: skip
    """Sample the image at each tap's shifted places, and then mix the taps by one convolution."""
    if deformable_groups != 1:
        raise NoRule
    (rows, _, height, width), kernel = offsets.shape, weight.shape[2:]
    shifts, places = emit.reshape(offsets, [rows, *kernel, 2, height, width]), []
    for axis in (1, 0):  # a grid has x before y
        taps = emit.reshape(emit.arange(kernel[axis], x.dtype), [-1, *[1] * (3 - axis)])
        starts = emit.reshape(
            emit.arange(offsets.shape[2 + axis], x.dtype), [-1, *[1] * (1 - axis)]
        )
        regular = emit.add(emit.mul(starts, strides[axis]), emit.mul(taps, dilations[axis]))
        centres = emit.add(emit.add(emit.select(shifts, 3, axis), regular), 0.5 - paddings[axis])
        places.append(emit.sub(emit.mul(centres, 2 / x.shape[2 + axis]), 1))
    sampled = emit.grid_sample(x, emit.reshape(emit.stack(places, -1), [rows, -1, width, 2]))
    if mask is not None:
        sampled = emit.mul(sampled, emit.reshape(mask, [rows, 1, -1, width]))
    mixing = emit.reshape(weight, [weight.shape[0], -1, 1, 1])
    return emit.conv2d(emit.reshape(sampled, [rows, -1, height, width]), mixing, groups=groups)


@rule("pool2d pool3d")
def pool(
    emit: Emitter, x: Variable, size: Ints | None = None, *, strides: Ints, paddings: Ints,
    ceil_mode: bool, exclusive: bool, data_format: str, pooling_type: str, global_pooling: bool,
    adaptive: bool, padding_algorithm: str, kernel_size: Ints | None = None,
) -> Variable:  # fmt: skip
    kernel, name = list(size or kernel_size or []), f"{pooling_type}_pool{x.ndim - 2}d"

    def slide(x: Variable, padding: Any) -> Any:
        counts = {} if pooling_type == "max" else {"count_include_pad": not exclusive}
        return emit.function(name, x, kernel, strides, padding, ceil_mode=ceil_mode, **counts)

    def run(x: Variable) -> Any:
        if adaptive or global_pooling:
            return emit.function(f"adaptive_{name}", x, 1 if global_pooling else kernel)
        sides = _sides(x, kernel, strides, paddings, padding_algorithm)
        for at, (n, (before, after)) in enumerate(zip(x.shape[2:], sides, strict=True)):
            if (
                isinstance(n, int) and before == after == 0
            ):  # Paddle cuts a window that is too large
                kernel[at] = min(kernel[at], n)
        for n, k, s, (before, after) in zip(x.shape[2:], kernel, strides, sides, strict=True):
            if ceil_mode and (not isinstance(after, int) or after + s > k):
                last = (n + before + after - k + s - 1) // s * s
                emit.require(computed("<", last, n + before), "A pooling window of padding alone")
        if _is_even(sides) and all(2 * p <= k for (p, _), k in zip(sides, kernel, strict=True)):
            return slide(x, [before for before, _ in sides])
        result = slide(padded(emit, x, sides, -math.inf if pooling_type == "max" else 0), 0)
        if pooling_type == "max" or not exclusive:
            return result
        inside = padded(emit, emit.ones([1, 1, *x.shape[2:]], x.dtype), sides)
        return emit.div(result, slide(inside, 0))

    return channels_first(emit, x, data_format, run)


@rule("max_pool2d_with_index")
def max_pool_with_index(
    emit: Emitter, x: Variable, *, kernel_size: Ints, strides: Ints, paddings: Ints,
    global_pooling: bool, adaptive: bool, ceil_mode: bool,
) -> Variable:  # fmt: skip
    """Nothing makes the indices, so a model that reads them is refused."""
    return pool(
        emit, x, kernel_size, strides=strides, paddings=paddings, ceil_mode=ceil_mode,
        exclusive=True, data_format="NCHW", pooling_type="max", global_pooling=global_pooling,
        adaptive=adaptive, padding_algorithm="EXPLICIT",
    )  # fmt: skip


@rule("nearest_interp linear_interp bilinear_interp trilinear_interp bicubic_interp")
def interpolate(
    emit: Emitter, x: Variable, size: Ints | None, sizes: Ints | None, factors: Ints | None, *,
    data_format: str, out_d: int, out_h: int, out_w: int, scale: Ints, interp_method: str,
    align_corners: bool, align_mode: int,
) -> Variable:  # fmt: skip
    dims, is_nearest = x.ndim - 2, interp_method == "nearest"
    factors = None if sizes or size else ((factors or scale) * dims)[:dims] or None

    def run(x: Variable) -> Variable:
        old = x.shape[2:]
        scaled = factors and [
            computed("int", n * by, 1) for n, by in zip(old, factors, strict=True)
        ]
        new = sizes or size or scaled or [out_d, out_h, out_w][-dims:]
        from_corner = align_mode == 1 and "linear" in interp_method and not align_corners
        if from_corner or (is_nearest and align_corners):
            for at, (n, count) in enumerate(zip(old, new, strict=True)):
                step = 1 / factors[at] if factors else n / count
                step = (n - 1) / computed("max", count - 1, 1) if align_corners else step
                places = emit.mul(emit.arange(count, "float32"), step)
                x = _resampled(emit, x, at + 2, places, n, is_nearest, dims - 1 - at)
            return x
        for at, (n, count) in enumerate(zip(old, new, strict=True)):
            may_be_one = count == 1 or (isinstance(count, Symbolic) and not factors)
            if may_be_one and not (is_nearest or align_corners or n == 1):
                x = emit.slice(x, at + 2, None, (count - 1) * n + 1)  # one pixel is the corner
        by_factor = factors and 1 not in new
        given = (None, factors) if by_factor else (new, None)
        return emit.interpolate(x, *given, interp_method, align_corners or None)

    return channels_first(emit, x, data_format, run)


def _resampled(
    emit: Emitter,
    x: Variable,
    dim: int,
    places: Variable,
    size: Number,
    is_nearest: bool,
    after: int,
) -> Variable:
    def at(indices: Variable) -> Variable:
        return emit.index_select(x, dim, emit.clamp(emit.astype(indices, "int64"), max=size - 1))

    if is_nearest:
        return at(emit.add(places, 0.5))
    low, share = at(places), emit.reshape(emit.sub(places, emit.floor(places)), [-1, *[1] * after])
    return emit.add(low, emit.mul(emit.sub(at(emit.add(emit.floor(places), 1)), low), share))


@rule("grid_sample")
def grid_sample(
    emit: Emitter, x: Variable, grid: Variable, *, mode: str, padding_mode: str, align_corners: bool
) -> Any:
    return emit.grid_sample(x, grid, mode, padding_mode, align_corners)


@rule("affine_grid")
def affine_grid(emit: Emitter, theta: Variable, sizes: Ints, *, align_corners: bool) -> Variable:
    (rows, _, height, width), terms = sizes, []
    for axis, n in enumerate((width, height)):
        span, first = (computed("max", n - 1, 1), 0) if align_corners else (n, 0.5)
        places = emit.sub(emit.mul(emit.add(emit.arange(n, theta.dtype), first), 2 / span), 1)
        factors = emit.reshape(emit.select(theta, 2, axis), [rows, 1, 1, 2])
        terms.append(emit.mul(emit.reshape(places, [-1, *[1] * (1 + axis)]), factors))
    return emit.add(emit.add(*terms), emit.reshape(emit.select(theta, 2, 2), [rows, 1, 1, 2]))


@rule("pad3d")
def pad3d(
    emit: Emitter, x: Variable, amounts: Ints, *, mode: str, pad_value: float, data_format: str
) -> Any:
    return channels_first(emit, x, data_format, lambda x: emit.pad(x, amounts, mode, pad_value))


@rule("unfold")
def unfold(
    emit: Emitter,
    x: Variable,
    *,
    kernel_sizes: Ints,
    strides: Ints,
    paddings: Ints,
    dilations: Ints,
) -> Any:
    windows = padded(emit, x, [paddings[0::2], paddings[1::2]])  # top, left, bottom, right
    for dim, (size, step, spacing) in enumerate(
        zip(kernel_sizes, strides, dilations, strict=True), 2
    ):
        windows = emit.unfold(windows, dim, spacing * (size - 1) + 1, step)
        windows = windows if spacing == 1 else emit.slice(windows, -1, step=spacing)
    return emit.flatten(emit.flatten(emit.permute(windows, [0, 1, 4, 5, 2, 3]), 4), 1, 3)


def _rearranged(emit: Emitter, x: Variable, parts: Ints, order: Ints, sizes: Ints) -> Variable:
    return emit.reshape(
        emit.permute(emit.reshape(x, [x.shape[0], *parts]), [0, *order]), [x.shape[0], -1, *sizes]
    )


@rule("pixel_shuffle")
def pixel_shuffle(emit: Emitter, x: Variable, *, upscale_factor: int, data_format: str) -> Variable:
    def run(x: Variable) -> Variable:
        (height, width), by = x.shape[2:], upscale_factor
        return _rearranged(
            emit, x, [-1, by, by, height, width], [1, 4, 2, 5, 3], [height * by, width * by]
        )

    return channels_first(emit, x, data_format, run)


@rule("pixel_unshuffle")
def pixel_unshuffle(
    emit: Emitter, x: Variable, *, downscale_factor: int, data_format: str
) -> Variable:
    def run(x: Variable) -> Variable:
        by = downscale_factor
        height, width = (size // by for size in x.shape[2:])
        return _rearranged(emit, x, [-1, height, by, width, by], [1, 3, 5, 2, 4], [height, width])

    return channels_first(emit, x, data_format, run)


@rule("channel_shuffle")
def channel_shuffle(emit: Emitter, x: Variable, *, groups: int, data_format: str) -> Variable:
    def run(x: Variable) -> Variable:
        return _rearranged(emit, x, [groups, -1, *x.shape[2:]], [2, 1, 3, 4], [*x.shape[2:]])

    return channels_first(emit, x, data_format, run)
