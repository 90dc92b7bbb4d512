"""Where a rank's elements lie in the whole tensor, in its neutral layout.

Tensor parallel leaves a rank a box of a weight, and ZeRO a flat run of that box. Such a run is a
few boxes again, so boxes are all that a checkpoint needs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from polymp.checkpoint.reader import LazyTensor
from polymp.interfaces.types import Array, Shape
from polymp.weights.entries import ModelEntry


def boxes_of_run(shape: Shape, start: int, stop: int) -> Iterator[tuple[list[int], list[int]]]:
    """The offsets and shapes of boxes that hold these elements of a flattened array, in order."""
    if start >= stop:
        return
    if not shape:
        yield [], []
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        if not inside and (rows := (stop - start) // row):
            yield [index, *[0] * len(shape[1:])], [rows, *shape[1:]]
            start += rows * row
            continue
        end = min(stop, (index + 1) * row)
        for offset, sizes in boxes_of_run(shape[1:], inside, end - index * row):
            yield [index, *offset], [1, *sizes]
        start = end


def to_boxes(
    held: ModelEntry, local_shape: Shape, start: int, run: Array
) -> Iterator[tuple[Shape, Array]]:
    """The run's values without any padding, with their offsets."""
    for offset, values in _views(held, local_shape, start, run):
        if values.size:
            yield offset, values


def read_run(
    held: ModelEntry, local_shape: Shape, start: int, length: int, stored: LazyTensor
) -> Array:
    """The inverse of `to_boxes`. Padding is zero."""
    run = np.zeros(length, stored.dtype)
    for offset, values in to_boxes(held, local_shape, start, run):
        values[...] = stored[
            [slice(at, at + n) for at, n in zip(offset, values.shape, strict=True)]
        ]
    return run


def _views(
    held: ModelEntry, local_shape: Shape, start: int, run: Array
) -> Iterator[tuple[Shape, Array]]:
    shape, split, at = held.shape if held.own.flattened else local_shape, held.slot.split, 0
    for offset, sizes in boxes_of_run(shape, start, min(start + len(run), math.prod(shape))):
        values = run[at : at + math.prod(sizes)].reshape(sizes)
        at += values.size
        if split:
            offset[split.dim] += split.group.rank * shape[split.dim]
            real = slice(max(split.size - offset[split.dim], 0))
            values = values[(slice(None),) * split.dim + (real,)]
        yield (offset[::-1], values.T) if held.own.transposed else (offset, values)
