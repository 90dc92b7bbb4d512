"""Rules for reading and writing parts of a tensor."""

from __future__ import annotations

from typing import Any

import numpy as np

from polymp.porting.capture.emitter import NoRule
from polymp.porting.capture.graph import Variable
from polymp.porting.capture.refusals import ON_VALUES, NotPortable
from polymp.porting.capture.sizes import Number
from polymp_paddle.pir.emitter import Emitter, Ints, Tensors
from polymp_paddle.pir.folding import Numbers
from polymp_paddle.pir.rules.table import RULES, rule

_ENDLESS = 2**31 - 1


def _sliced(emit: Emitter, x: Variable, dim: int, start: Number, end: Number, step: Number) -> Any:
    def is_open(bound: Number) -> bool:
        return isinstance(bound, int) and abs(bound) >= _ENDLESS

    if isinstance(step, int) and step < 0:  # count from the other end of the flipped tensor
        first, last = (None if is_open(each) else -1 - each for each in (start, end))
        return emit.slice(emit.flip(x, [dim]), dim, first, last, -step)
    bounds = None if start == 0 else start, None if is_open(end) else end
    return x if (*bounds, step) == (None, None, 1) else emit.slice(x, dim, *bounds, step)


@rule("slice")
def slice_of(
    emit: Emitter, x: Variable, starts: Ints, ends: Ints, *, axes: Ints, decrease_axis: Ints
) -> Any:
    ndim = x.ndim
    dropped, cuts = [dim % ndim for dim in decrease_axis], zip(axes, starts, ends, strict=True)
    for dim, start, end in sorted(cuts, key=lambda cut: -(cut[0] % ndim)):
        is_index = dim % ndim in dropped
        x = (
            emit.select(x, dim % ndim, start)
            if is_index
            else _sliced(emit, x, dim % ndim, start, end, 1)
        )
    return x


@rule("strided_slice")
def strided_slice(
    emit: Emitter, x: Variable, starts: Ints, ends: Ints, steps: Ints, *, axes: Ints
) -> Any:
    for cut in zip(axes, starts, ends, steps, strict=True):
        x = _sliced(emit, x, *cut)
    return x


@rule("set_value")
def set_value(
    emit: Emitter, x: Variable, starts: Ints, ends: Ints, steps: Ints, *,
    axes: Ints, decrease_axes: Ints, none_axes: Ints, shape: Ints, values: list[float],
) -> Variable:  # fmt: skip
    value = emit.tensor(Numbers.of(np.reshape(values, shape if values[1:] else []), x.dtype))
    where = {"axes": axes, "decrease_axes": decrease_axes, "none_axes": none_axes}
    return set_tensor(emit, x, value, starts, ends, steps, **where)


@rule("set_value_with_tensor")
def set_tensor(
    emit: Emitter, x: Variable, value: Variable, starts: Ints, ends: Ints, steps: Ints, *,
    axes: Ints, decrease_axes: Ints, none_axes: Ints,
) -> Variable:  # fmt: skip
    if (none_axes and value.ndim) or any(isinstance(step, int) and step < 0 for step in steps):
        raise NoRule
    # An index of -1 comes as the slice from -1 to 0.
    ends = [
        _ENDLESS if (d in decrease_axes and s == -1) else e
        for d, s, e in zip(axes, starts, ends, strict=True)
    ]
    cuts, parts = list(zip(axes, starts, ends, steps, strict=True)), [x]
    for cut in cuts:
        parts.append(_sliced(emit, parts[-1], *cut))
    sizes = emit.measured(parts[-1], x.ndim).shape
    seen = [size for dim, size in enumerate(sizes) if dim not in decrease_axes]
    if value.ndim > len(seen):
        value = emit.reshape(
            value, value.shape[value.ndim - len(seen) :], into=Variable((), value.dtype)
        )
    new = emit.reshape(emit.expand(emit.cast(value, x.dtype), seen), sizes)
    for whole, cut in reversed(list(zip(parts, cuts, strict=False))):
        new = emit.slice_scatter(whole, new, *cut)
    return new


@rule("gather")
def gather(emit: Emitter, x: Variable, index: Variable, axis: Number) -> Variable:
    return emit.index(
        x, [*[None] * (axis % x.ndim), emit.flatten(index) if index.ndim > 1 else index]
    )


@rule("index_select")
def index_select(emit: Emitter, x: Variable, index: Variable, *, axis: int) -> Variable:
    return gather(emit, x, index, axis)


def _coordinates(emit: Emitter, index: Variable) -> Tensors:
    return [emit.select(index, -1, at) for at in range(min(index.shape[-1], 32))]


RULES.update(
    gather_nd=lambda emit, x, index: emit.index(x, _coordinates(emit, index)),
    scatter_nd_add=lambda emit, x, index, y: emit.index_put(x, _coordinates(emit, index), y, True),
    take_along_axis=lambda emit, x, index, *, axis: emit.gather(x, axis, index),
    index_sample=lambda emit, x, index: emit.gather(x, 1, index),
    index_add=lambda emit, x, index, y, *, axis: emit.index_add(x, axis, index, y),
    masked_select=lambda emit, x, mask: emit.masked_select(x, emit.expand(mask, x.shape)),
)


@rule("scatter")
def scatter(emit: Emitter, x: Variable, index: Variable, rows: Variable, *, overwrite: bool) -> Any:
    """Without `overwrite`, the rows that it writes are the sums of the new ones alone."""
    places = [emit.flatten(index) if index.ndim > 1 else index]
    if not overwrite:
        x = emit.index_put(x, places, emit.zeros([], x.dtype))
    return emit.index_put(x, places, rows, not overwrite)


@rule("put_along_axis")
def put_along_axis(
    emit: Emitter,
    x: Variable,
    index: Variable,
    y: Variable,
    *,
    axis: int,
    reduce: str,
    include_self: bool,
) -> Variable:
    if reduce not in ("assign", "add") or not include_self:
        raise NoRule
    return (emit.scatter if reduce == "assign" else emit.scatter_add)(x, axis, index, y)


@rule("index_put")
def index_put(
    emit: Emitter, x: Variable, indices: Tensors, y: Variable, *, accumulate: bool
) -> Any:
    if all(each.dtype != "bool" for each in indices):
        return emit.index_put(x, indices, y, accumulate)
    if indices[1:] or any(size != 1 for size in y.shape):
        raise NotPortable("Assigning several values through a boolean mask", ON_VALUES)
    mask = emit.reshape(indices[0], [*indices[0].shape, *[1] * (x.ndim - indices[0].ndim)])
    value = emit.reshape(y, [])
    return emit.where(mask, emit.add(x, value) if accumulate else value, x)


@rule("nonzero")
def nonzero(emit: Emitter, x: Variable) -> Variable:
    mask, columns = emit.cast(x, "bool"), []
    for dim, size in enumerate(x.shape):
        places = emit.reshape(emit.arange(size), [-1, *[1] * (x.ndim - 1 - dim)])
        columns.append(emit.masked_select(emit.expand(places, x.shape), mask))
    return emit.stack(columns, 1)
