"""Padding, repeating and rearranging the elements of a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

from polymp.errors import SetupError, check_choice, check_integer
from polymp.interfaces.types import Tensor
from polymp.ops import elementwise, indexing, tensors
from polymp.ops._checks import Dims, checked_dim, checked_dims, resized, shape_of
from polymp.ops._promotion import cast_like, widened
from polymp.ops._replaceable import replaceable
from polymp.ops.logic import clamp, masked_fill

PadMode: TypeAlias = Literal["constant", "reflect", "replicate", "circular"]


def pad(x: Tensor, pad: Sequence[int], mode: PadMode = "constant", value: float = 0) -> Tensor:
    """Extend the last dimensions of a tensor.

    Args:
        x: The tensor to extend.
        pad: How much to add before and after the last dimension, then the one before it, and so
            on. A negative amount crops.
        mode: "constant" fills with `value`, "reflect" mirrors at the edge without repeating it,
            "replicate" repeats the edge, and "circular" wraps around.
        value: The constant.

    Raises:
        SetupError: `pad` does not fit the shape, or `mode` is unknown.

    Example:
        >>> polymp.to_numpy(ops.pad(ops.arange(3), (2, 1), "reflect")).tolist()
        [2, 1, 0, 1, 2, 1]
    """
    check_choice("mode", mode, get_args(PadMode))
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise SetupError(f"pad is {tuple(pad)}; it needs a pair for dimensions of {shape_of(x)}.")
    for size, before, after in zip(shape_of(x)[::-1], pad[::2], pad[1::2], strict=False):
        most = {"reflect": size - 1, "circular": size}.get(mode, math.inf)
        if size + min(before, 0) + min(after, 0) < 0 or max(before, after) > most:
            raise SetupError(f"pad is {tuple(pad)}, too much for {shape_of(x)} in {mode} mode.")
    return _pad(x, tuple(pad), mode, value or 0) if any(pad) else x


def flip(x: Tensor, dims: int | Sequence[int]) -> Tensor:
    """Reverse the order of the entries along each of `dims`."""
    is_idle = x.ndim == 0 or (isinstance(dims, Sequence) and not dims)
    return x if is_idle else cast_like(_flip(widened(x), checked_dims(x, dims)), x)


def roll(x: Tensor, shifts: int | Sequence[int], dims: Dims = None) -> Tensor:
    """Move entries forward by `shifts` along `dims`, wrapping around; by default as if flat."""
    amounts = shifts if isinstance(shifts, Sequence) else [shifts]
    along = [] if dims is None else dims if isinstance(dims, Sequence) else [dims]
    if len(amounts) != max(len(along), 1):
        raise SetupError(f"shifts is {shifts}, but it needs one number for each of dims {dims}.")
    if not along:
        return tensors.reshape(roll(tensors.reshape(x, [-1]), amounts, 0), x.shape)
    for amount, dim in zip(amounts, along, strict=True):
        size = x.shape[checked_dim(x, dim)]
        if moved := amount % max(size, 1):
            x = tensors.cat(tensors.split(x, [size - moved, moved], dim)[::-1], dim)
    return x


def repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    """Tile `x` the given number of times along each dimension. More numbers add leading ones."""
    if len(repeats) < x.ndim:
        raise SetupError(f"repeats is {tuple(repeats)}, too few numbers for {shape_of(x)}.")
    x = tensors.reshape(x, [*[1] * (len(repeats) - x.ndim), *x.shape])
    for dim, count in enumerate(repeats):
        x = _copies(x, dim, count, interleaved=False)
    return x


def repeat_interleave(x: Tensor, repeats: int, dim: int | None = None) -> Tensor:
    """Repeat each entry of dimension `dim` in its place; by default each element, into a vector.

    Example:
        >>> polymp.to_numpy(ops.repeat_interleave(ops.arange(2), 2)).tolist()
        [0, 0, 1, 1]
    """
    if dim is None:
        x, dim = tensors.reshape(x, [-1]), 0
    return _copies(x, checked_dim(x, dim), repeats, interleaved=True)


def tril(x: Tensor, diagonal: int = 0) -> Tensor:
    """Zero the last two dimensions above a diagonal. A positive one lies above the main one."""
    return masked_fill(x, _diagonals(x) > diagonal, 0)


def triu(x: Tensor, diagonal: int = 0) -> Tensor:
    """Zero the last two dimensions below a diagonal. A positive one lies above the main one."""
    return masked_fill(x, _diagonals(x) < diagonal, 0)


def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """Drop two dimensions, and add their diagonal as the last. A positive `offset` is above it."""
    first, second = checked_dim(x, dim1), checked_dim(x, dim2)
    others = [dim for dim in range(x.ndim) if dim not in (first, second)]
    flat = tensors.flatten(tensors.permute(x, [*others, first, second]), -2)
    rows, columns = x.shape[first], x.shape[second]
    count = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start = offset if offset > 0 else -offset * columns
    return indexing.slice(flat, -1, start, start + count * (columns + 1), columns + 1)


def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    """Return windows of `size` entries along `dim`, one every `step`, as `Tensor.unfold` does.

    Dimension `dim` then counts the windows, and a new last dimension runs through each.

    Example:
        >>> polymp.to_numpy(ops.unfold(ops.arange(5), 0, 3, 2)).tolist()
        [[0, 1, 2], [2, 3, 4]]
    """
    dim = checked_dim(x, dim)
    check_integer("size", size)
    check_integer("step", step)
    if size > x.shape[dim]:
        raise SetupError(f"size is {size}, more than dimension {dim} of {shape_of(x)}.")
    count = (x.shape[dim] - size) // step + 1
    windows = indexing.take(x, dim, window_indices(count, size, step))
    order = [*range(dim + 1), *range(dim + 2, x.ndim + 1), dim + 1]
    return tensors.permute(tensors.reshape(windows, resized(x, dim, count, size)), order)


def window_indices(count: int, size: int, step: int, dilation: int = 1) -> Tensor:
    """Return the indices of `count` windows, in the shape `[count, size]`."""
    return tensors.unsqueeze(tensors.arange(count), 1) * step + tensors.arange(size) * dilation


@replaceable
def _pad(x: Tensor, pad: Sequence[int], mode: PadMode, value: float) -> Tensor:
    for dim, before, after in zip(range(x.ndim)[::-1], pad[::2], pad[1::2], strict=False):
        if before or after:
            x = _pad_along(x, dim, before, after, mode, value)
    return x


def _pad_along(x: Tensor, dim: int, before: int, after: int, mode: str, value: float) -> Tensor:
    last = x.shape[dim] - 1
    if mode in ("reflect", "replicate"):
        at = tensors.positions(x, dim, before + last + 1 + after) - before
        if mode == "replicate":
            return indexing.take(x, dim, clamp(at, 0, last))
        return indexing.take(x, dim, elementwise.abs(elementwise.abs(at) - last) * -1 + last)

    x = indexing.slice(x, dim, max(-before, 0), last + 1 + min(after, 0))

    def border(start: int, width: int) -> list[Tensor]:
        if width <= 0:
            return []
        if mode == "circular":
            return [tensors.narrow(x, dim, start, width)]
        return [tensors.filled_like(x, resized(x, dim, width), value)]

    return tensors.cat([*border(-before, before), x, *border(0, after)], dim)


@replaceable
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = indexing.take(x, dim, tensors.positions(x, dim) * -1 + (x.shape[dim] - 1))
    return x


def _copies(x: Tensor, dim: int, count: int, interleaved: bool) -> Tensor:
    check_integer("repeats", count, 0)
    shape, at = resized(x, dim, x.shape[dim] * count), dim + interleaved
    if 0 in shape:
        return tensors.filled_like(x, shape, 0)
    if count == 1:
        return x
    single = tensors.unsqueeze(x, at)
    return tensors.reshape(tensors.expand(single, resized(single, at, count)), shape)


def _diagonals(x: Tensor) -> Tensor:
    """Return the number of the diagonal that each element lies on."""
    if x.ndim < 2:
        raise SetupError(f"tril and triu need two dimensions or more, but got {shape_of(x)}.")
    return tensors.positions(x, x.ndim - 1) - tensors.positions(x, x.ndim - 2)
