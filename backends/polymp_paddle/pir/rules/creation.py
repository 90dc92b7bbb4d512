"""Rules for operators that make a tensor, or read its sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from polymp.porting.capture.emitter import NoRule
from polymp.porting.capture.graph import Variable
from polymp.porting.capture.refusals import ON_VALUES, NotPortable
from polymp.porting.capture.sizes import Number, computed, rounded_up, truncated
from polymp_paddle.pir.emitter import Emitter, Ints, Operand, Tensors
from polymp_paddle.pir.folding import Numbers, converted
from polymp_paddle.pir.rules.table import rule


@rule("shape shape64")
def shape(emit: Emitter, x: Variable) -> Numbers:
    return Numbers.of(x.shape, emit.result.dtype)


@rule("numel")
def numel(emit: Emitter, x: Variable) -> Numbers:
    return Numbers.of(math.prod(x.shape), "int64")


def filled(emit: Emitter, sizes: Sequence[Number], value: Operand) -> Variable:
    dtype = emit.result.dtype
    if isinstance(value, Variable):
        return emit.expand(emit.reshape(emit.detach(emit.cast(value, dtype)), []), sizes)
    return emit.full(sizes, converted(value, dtype), dtype)


@rule("full")
def full(emit: Emitter, *, value: float) -> Variable:
    return filled(emit, emit.result.shape, value)


@rule("full_with_tensor")
def full_with_tensor(emit: Emitter, value: Operand, sizes: Ints) -> Variable:
    return filled(emit, sizes, value)


@rule("empty")
def empty(emit: Emitter, sizes: Ints) -> Variable:
    return filled(emit, sizes, 0)


@rule("full_like empty_like fill")
def full_like(emit: Emitter, x: Variable, value: Operand = 0) -> Variable:
    return filled(emit, x.shape, value)


@rule("full_batch_size_like")
def full_of_rows(
    emit: Emitter, x: Variable, *, value: float, input_dim_idx: int, output_dim_idx: int
) -> Variable:
    sizes = enumerate(emit.result.shape)
    return filled(
        emit, [x.shape[input_dim_idx] if d == output_dim_idx else n for d, n in sizes], value
    )


@rule("assign_value")
def assign_value(emit: Emitter, *, values: list[float]) -> Variable:
    return emit.constant(np.reshape(values, emit.result.shape), emit.result.dtype)


@rule("arange")
def arange(emit: Emitter, start: Number, end: Number, step: Number) -> Variable:
    count = computed("max", rounded_up(end - start if step == 1 else (end - start) / step), 0)
    return _stepping(
        emit, end if (start, step) == (0, 1) and "int" in emit.result.dtype else count, start, step
    )


@rule("linspace")
def linspace(emit: Emitter, start: Number, stop: Number, count: Number) -> Variable:
    if "float" not in emit.result.dtype:
        raise NoRule
    return _stepping(emit, count, start, (stop - start) / computed("max", count - 1, 1))


def _stepping(emit: Emitter, count: Number, start: Number, step: Number) -> Variable:
    dtype = emit.result.dtype
    return _scaled(emit, emit.arange(count, dtype, into=Variable(dtype=dtype)), step, start)


def _scaled(emit: Emitter, x: Variable, factor: Number, term: Number) -> Variable:
    return emit.arithmetic("+", emit.arithmetic("*", x, factor, x.dtype), term, x.dtype)


@rule("eye")
def eye(emit: Emitter, rows: Number, columns: Number) -> Variable:
    return emit.tril(emit.triu(filled(emit, [truncated(rows), truncated(columns)], 1)))


@rule("meshgrid")
def meshgrid(emit: Emitter, axes: Tensors) -> Tensors:
    sizes, places = [math.prod(x.shape) for x in axes], range(len(axes))
    along = (emit.reshape(x, [-1 if d == at else 1 for d in places]) for at, x in enumerate(axes))
    return [emit.expand(x, sizes) for x in along]


@rule("one_hot")
def one_hot(emit: Emitter, x: Variable, classes: Number) -> Variable:
    return emit.astype(emit.one_hot(x, classes), "float32")


@rule("sequence_mask")
def sequence_mask(emit: Emitter, lengths: Variable, longest: Number) -> Variable:
    if longest == -1:
        raise NotPortable("A mask as long as the longest sequence", ON_VALUES)
    return emit.astype(
        emit.lt(emit.arange(longest), emit.unsqueeze(lengths, -1)), emit.result.dtype
    )


@rule("uniform")
def uniform(emit: Emitter, sizes: Ints, low: Number, high: Number, *, seed: int) -> Variable:
    return _scaled(emit, _drawn(emit, "rand", sizes, seed), high - low, low)


@rule("gaussian")
def gaussian(emit: Emitter, sizes: Ints, *, mean: float, std: float, seed: int) -> Variable:
    return _scaled(emit, _drawn(emit, "randn", sizes, seed), std, mean)


@rule("bernoulli")
def bernoulli(emit: Emitter, x: Variable) -> Variable:
    return emit.astype(emit.lt(_drawn(emit, "rand", x.shape, 0), x), x.dtype)


def _drawn(emit: Emitter, function: str, sizes: Sequence[Number], seed: int) -> Variable:
    if seed:
        raise NotPortable("A draw with a seed of its own", "Use the default generator.")
    drawn = Variable(dtype=emit.result.dtype)
    emit.function(function, sizes, drawn.dtype, into=drawn)
    return drawn
