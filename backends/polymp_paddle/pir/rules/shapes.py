"""Rules for casts, views, joining and splitting."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from polymp.porting.capture.emitter import NoRule
from polymp.porting.capture.graph import Variable
from polymp.porting.capture.sizes import Number, computed
from polymp_paddle.pir.emitter import Emitter, Ints, Tensors
from polymp_paddle.pir.rules.table import RULES, rule


@rule("assign assign_out memcpy memcpy_d2h memcpy_h2d")
def unchanged(emit: Emitter, x: Any) -> Any:
    return x


@rule("builtin.split")
def unpacked(emit: Emitter, items: Any) -> tuple[Any, ...]:
    return tuple(items)


@rule("builtin.slice")
def item(emit: Emitter, items: Any, *, index: int) -> Any:
    return items[index]


RULES.update(
    share_data=lambda emit, x: emit.detach(x),
    cast=lambda emit, x: emit.cast(x, emit.result.dtype),
    flip=lambda emit, x, *, axis: emit.flip(x, axis),
    tril=lambda emit, x, *, diagonal: emit.tril(x, diagonal),
    triu=lambda emit, x, *, diagonal: emit.triu(x, diagonal),
    diagonal=lambda emit, x, *, offset, axis1, axis2: emit.diagonal(x, offset, axis1, axis2),
    repeat_interleave=lambda emit, x, *, repeats, axis: emit.repeat_interleave(x, repeats, axis),
)


@rule("reshape")
def reshape(emit: Emitter, x: Variable, sizes: Ints) -> Variable:
    """A size of 0 means that of the input."""
    return emit.reshape(x, [x.shape[dim] if size == 0 else size for dim, size in enumerate(sizes)])


@rule("flatten")
def flatten(emit: Emitter, x: Variable, *, start_axis: int, stop_axis: int) -> Variable:
    return emit.flatten(x, start_axis, stop_axis) if x.ndim else emit.reshape(x, [1])


@rule("transpose")
def transpose(emit: Emitter, x: Variable, *, perm: list[int]) -> Variable:
    return emit.permute(x, [*perm, *range(len(perm), x.ndim)])


@rule("squeeze")
def squeeze(emit: Emitter, x: Variable, dims: Ints) -> Variable:
    chosen = {dim % max(x.ndim, 1) for dim in dims} or {d for d, n in enumerate(x.shape) if n == 1}
    for dim in sorted(chosen & set(range(x.ndim)), reverse=True):
        x = emit.squeeze(x, dim)
    return x


@rule("unsqueeze")
def unsqueeze(emit: Emitter, x: Variable, dims: Ints) -> Variable:
    return functools.reduce(emit.unsqueeze, dims, x)


@rule("expand")
def expand(emit: Emitter, x: Variable, sizes: Ints) -> Variable:
    return emit.expand(x, sizes)


@rule("expand_as")
def expand_as(emit: Emitter, x: Variable, y: Variable | None, *, target_shape: Ints) -> Variable:
    return emit.expand(x, y.shape if y else target_shape)


@rule("broadcast_tensors")
def broadcast_tensors(emit: Emitter, parts: Tensors) -> Tensors:
    ndim = max(x.ndim for x in parts)
    columns = zip(*([1] * (ndim - x.ndim) + list(x.shape) for x in parts), strict=True)
    sizes = [functools.reduce(functools.partial(computed, "max"), each) for each in columns]
    return [emit.expand(x, sizes) for x in parts]


@rule("tile")
def tile(emit: Emitter, x: Variable, times: Ints) -> Variable:
    return emit.repeat(x, [*[1] * (x.ndim - len(times)), *times])


@rule("roll")
def roll(emit: Emitter, x: Variable, shifts: Ints, *, axis: list[int]) -> Variable:
    return emit.roll(x, shifts, axis or None)


@rule("concat")
def concat(emit: Emitter, parts: Tensors, axis: Number) -> Variable:
    return emit.cat(parts, axis)


@rule("stack")
def stack(emit: Emitter, parts: Tensors, *, axis: int) -> Variable:
    return emit.stack(parts, axis)


@rule("add_n")
def add_n(emit: Emitter, terms: Tensors) -> Variable:
    return functools.reduce(emit.add, terms)


@rule("split")
def split(emit: Emitter, x: Variable, sizes: Ints, axis: Number) -> Tensors:
    rest = x.shape[axis] - sum(size for size in sizes if size != -1)
    parts = tuple(Variable() for _ in sizes)
    emit.split(x, [rest if size == -1 else size for size in sizes], axis, into=parts)
    return list(parts)


@rule("split_with_num")
def split_with_num(emit: Emitter, x: Variable, axis: Number, *, num: int) -> Tensors:
    return split(emit, x, [x.shape[axis] // num] * _count(num), axis)


@rule("unbind unstack")
def unbind(emit: Emitter, x: Variable, *, axis: int) -> Tensors:
    return [emit.select(x, axis, index) for index in range(_count(x.shape[axis]))]


def _count(parts: int) -> int:
    if parts > 10_000:
        raise NoRule
    return parts


@rule("pad")
def pad(
    emit: Emitter, x: Variable, value: Number, widths: Ints | None = None, *, paddings: Any = ()
) -> Any:
    """PIR lists the first dimension first. Widths that are formulas come as an input."""
    sides = widths or paddings
    return padded(emit, x, list(zip(sides[::2], sides[1::2], strict=True)), value)


def padded(emit: Emitter, x: Variable, sides: Sequence[Sequence[Number]], value: Number = 0) -> Any:
    """Pad the last dimensions, of which `sides` has the first one first."""
    amounts = [each for pair in reversed(sides) for each in pair]
    while amounts[-2:] == [0, 0]:
        del amounts[-2:]
    return emit.pad(x, amounts, value=value) if amounts else x
