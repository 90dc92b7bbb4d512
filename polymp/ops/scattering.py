"""Writing into parts of a tensor. Each function returns a new tensor, and leaves `x` alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

from polymp.errors import SetupError, check_choice
from polymp.interfaces.types import Operand, Tensor
from polymp.native.arrays import is_floating
from polymp.ops import reductions, tensors
from polymp.ops._checks import checked_dim, common_shape, resized, shape_of
from polymp.ops._promotion import accumulable, as_tensors, cast_like, is_tensor
from polymp.ops._replaceable import replaceable
from polymp.ops.arithmetic import div
from polymp.ops.indexing import Places, checked_index, gather, sliced_range, spread, take
from polymp.ops.logic import clamp, masked_fill, where

ScatterReduction: TypeAlias = Literal["sum", "mean", "prod", "amax", "amin"]


def slice_scatter(
    x: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    """Return `x`, with `src` in the place of `slice(x, dim, start, end, step)`.

    Raises:
        SetupError: The slice is invalid, or `src` does not have its shape.

    Example:
        >>> polymp.to_numpy(ops.slice_scatter(ops.zeros([4]), ops.ones([2]), 0, 1, 3)).tolist()
        [0.0, 1.0, 1.0, 0.0]
    """
    dim = checked_dim(x, dim)
    taken, size = sliced_range(x, dim, start, end, step), x.shape[dim]
    if shape_of(src) != (shape := resized(x, dim, len(taken))):
        raise SetupError(f"The slice has the shape {shape}, but src has {shape_of(src)}.")
    if not taken:
        return x
    if step == 1:
        before = [tensors.narrow(x, dim, 0, taken.start)] if taken.start else []
        after = [tensors.narrow(x, dim, taken.stop, size - taken.stop)] if taken.stop < size else []
        return tensors.cat([*before, cast_like(src, x), *after], dim)
    offsets = tensors.positions(x, dim) - taken.start
    nearest = clamp(div(offsets, step, rounding_mode="floor"), 0, len(taken) - 1)
    return where(offsets == nearest * step, take(cast_like(src, x), dim, nearest), x)


def select_scatter(x: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """Return `x`, with `src` in the place of `select(x, dim, index)`."""
    dim = checked_dim(x, dim)
    if not -x.shape[dim] <= index < x.shape[dim]:
        raise SetupError(f"index is {index}, which is outside dimension {dim} of {shape_of(x)}.")
    return slice_scatter(x, tensors.unsqueeze(src, dim), dim, index, index + 1 or None)


def scatter(x: Tensor, dim: int, index: Tensor, src: Operand) -> Tensor:
    """Return `x`, with the elements of `src` at the places that `gather` would read.

    Args:
        x: The tensor to start from.
        dim: The dimension that `index` refers to.
        index: Integer indices, with as many dimensions as `x`. If one repeats, any of its values
            may win.
        src: A number, or a tensor that is at least as large as `index`.

    Raises:
        SetupError: The shapes do not fit, or an index is out of range.

    Example:
        >>> polymp.to_numpy(ops.scatter(ops.zeros([3]), 0, polymp.tensor([2]), 5.0)).tolist()
        [0.0, 0.0, 5.0]
    """
    values = src if is_tensor(src) else tensors.filled_like(x, index.shape, src)  # type: ignore[arg-type]
    return _scatter_into(x, dim, index, values, None)


def scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """Return `x`, with the elements of `src` added at the places that `scatter` would write."""
    return _scatter_into(x, dim, index, src, "sum")


def scatter_reduce(
    x: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: ScatterReduction,
    *,
    include_self: bool = True,
) -> Tensor:
    """Like `scatter`, but take the "sum", "mean", "prod", "amax" or "amin" of a place's values.

    `include_self` counts the element of `x` among them.
    """
    check_choice("reduce", reduce, get_args(ScatterReduction))
    return _scatter_into(x, dim, index, src, reduce, include_self)


def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Return `x`, with each entry of `source` along `dim` added to the one that `index` names."""
    dim = checked_dim(x, dim)
    if shape_of(source) != (shape := resized(x, dim, math.prod(index.shape))):
        raise SetupError(f"index_add needs a source of shape {shape}, but got {shape_of(source)}.")
    return scatter_add(x, dim, spread(index, dim, shape), source)


def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Operand, accumulate: bool = False
) -> Tensor:
    """Return `x`, with `values` in the place of `index(x, indices)`, or added there.

    `values` broadcasts to that shape. If it is a single value, one boolean mask may stand in for
    the tensors of indices.

    Raises:
        SetupError: As for `index`, or `values` does not broadcast.
    """
    values, _ = as_tensors(tensors.dtype(x), values, x)
    given = [(dim, each) for dim, each in enumerate(indices) if each is not None]
    is_single = math.prod(values.shape) == 1
    if is_single and len(given) == 1 and tensors.dtype(given[0][1]) == "bool":
        return _put_masked(x, *given[0], tensors.reshape(values, [1] * x.ndim), accumulate)
    places = Places.of(x, indices)
    merged, picked = places.merged(x), places.picked_shape
    extra = [1] * (len(picked) - values.ndim)
    sizes = common_shape("index_put", picked, values.shape)
    if math.prod(sizes) != math.prod(picked):
        raise SetupError(f"index_put cannot fit values of shape {shape_of(values)} into {picked}.")
    values = tensors.expand(tensors.reshape(values, [*extra, *values.shape]), sizes)
    shape = resized(merged, places.dim, math.prod(places.offsets.shape))
    index, src = spread(places.offsets, places.dim, shape), tensors.reshape(values, shape)
    return places.unmerged(_write(merged, places.dim, index, src, "sum" if accumulate else None), x)


def _put_masked(x: Tensor, dim: int, mask: Tensor, value: Tensor, accumulate: bool) -> Tensor:
    if shape_of(x)[dim : dim + mask.ndim] != shape_of(mask):
        raise SetupError(f"A mask of shape {shape_of(mask)} does not fit {shape_of(x)} at {dim}.")
    mask = tensors.reshape(mask, [*mask.shape, *[1] * (x.ndim - dim - mask.ndim)])
    return where(
        mask, cast_like(accumulable(x) + accumulable(value), x) if accumulate else value, x
    )


def _scatter_into(
    x: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: ScatterReduction | None,
    include_self: bool = True,
) -> Tensor:
    """Check the arguments, and cut `x` and `src` down to what a smaller `index` reaches."""
    dim = checked_dim(x, dim)
    if not x.ndim == index.ndim == src.ndim or any(
        size > src.shape[at] or (at != dim and size > x.shape[at])
        for at, size in enumerate(index.shape)
    ):
        raise SetupError(
            f"Cannot scatter {shape_of(src)} into {shape_of(x)} along dimension {dim} with "
            f"indices of shape {shape_of(index)}."
        )
    for at, size in enumerate(index.shape):
        if size < src.shape[at]:
            src = tensors.narrow(src, at, 0, size)
        if at != dim and size < x.shape[at]:
            part = tensors.narrow(x, at, 0, size)
            written = _scatter_into(part, dim, index, src, reduce, include_self)
            return slice_scatter(x, written, at, 0, size)
    return _write(x, dim, checked_index(index, x.shape[dim]), src, reduce, include_self)


def _write(
    x: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: ScatterReduction | None,
    include_self: bool = True,
) -> Tensor:
    """`index` is in range, and has the shape of `src`, which differs from `x` only along `dim`."""
    if 0 in index.shape:
        return x
    start = accumulable(x)
    src = cast_like(src, start)
    if reduce is None:
        return cast_like(_scatter(start, dim, index, src), x)
    if reduce == "sum" and include_self:
        return cast_like(_scatter_add(start, dim, index, src), x)
    return cast_like(_scatter_reduce(start, dim, index, src, reduce, include_self=include_self), x)


@replaceable
def _scatter(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    writer = _writers(index, dim, x.shape[dim])
    return where(writer < 0, x, gather(src, dim, clamp(writer, 0)))


@replaceable
def _writers(index: Tensor, dim: int, size: int) -> Tensor:
    """Return for each of `size` places the position of an index that names it, or -1."""
    hits = _hits(index, dim, size)
    return reductions.amax(where(hits, tensors.positions(hits, dim + 1), -1), dim + 1)


@replaceable
def _scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    terms = where(_hits(index, dim, x.shape[dim]), tensors.unsqueeze(src, dim), 0)
    return x + reductions.sum(terms, dim + 1)


@replaceable
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    ones = tensors.filled_like(x, index.shape, 1)
    counts = _scatter_add(tensors.filled_like(x, x.shape, 0), dim, index, ones)
    largest = math.inf if is_floating(x) else 2**63 - 1
    neutral = {"prod": 1, "amax": -largest, "amin": largest}.get(reduce, 0)
    start = x if include_self else masked_fill(x, counts != 0, neutral)
    if reduce in ("sum", "mean"):
        total = _scatter_add(start, dim, index, src)
        divisor = counts + 1 if include_self else clamp(counts, 1)
        mode: Literal["floor"] | None = None if is_floating(x) else "floor"
        return total if reduce == "sum" else div(total, divisor, rounding_mode=mode)
    terms = where(_hits(index, dim, x.shape[dim]), tensors.unsqueeze(src, dim), neutral)
    reduction = {"prod": reductions.prod, "amax": reductions.amax, "amin": reductions.amin}[reduce]
    return reduction(tensors.cat([tensors.unsqueeze(start, dim + 1), terms], dim + 1), dim + 1)


def _hits(index: Tensor, dim: int, size: int) -> Tensor:
    """Compare all pairs: dimension `dim` of the result is the place, and the next is the index."""
    index = tensors.unsqueeze(index, dim)
    return index == tensors.positions(index, dim, size)
