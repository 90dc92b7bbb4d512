"""Mapping a rank's shard of a tensor to its place in the whole tensor, in the neutral layout.

Tensor parallel leaves a rank a box (a rectangular block) of a weight, and ZeRO a range of that
box's flattened elements. Such a range is a few boxes again, so a checkpoint needs only boxes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from polymp.checkpoint.reader import LazyTensor
from polymp.interfaces.types import Array, Shape
from polymp.weights.entries import ModelEntry


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the offset and shape of each box that the flat range `start:stop` covers, in order."""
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
        for offset, sizes in boxes_of_range(shape[1:], inside, end - index * row):
            yield [index, *offset], [1, *sizes]
        start = end


def to_boxes(
    entry: ModelEntry, local_shape: Shape, start: int, shard: Array
) -> Iterator[tuple[Shape, Array]]:
    """Yield a flat shard's boxes, as unpadded views with their offsets in the whole tensor.

    The shard begins at element `start` of this rank's tensor, whose shape is `local_shape`.
    """
    for offset, values in _views(entry, local_shape, start, shard):
        if values.size:
            yield offset, values


def read_shard(
    entry: ModelEntry, local_shape: Shape, start: int, length: int, stored: LazyTensor
) -> Array:
    """Read a flat shard from a stored tensor, as the inverse of `to_boxes`. Padding is zero."""
    shard = np.zeros(length, stored.dtype)
    for offset, values in to_boxes(entry, local_shape, start, shard):
        values[...] = stored[
            [slice(at, at + n) for at, n in zip(offset, values.shape, strict=True)]
        ]
    return shard


def _views(
    entry: ModelEntry, local_shape: Shape, start: int, shard: Array
) -> Iterator[tuple[Shape, Array]]:
    shape = entry.shape if entry.layer_form.flattened else local_shape
    split, used = entry.slot.split, 0
    for offset, sizes in boxes_of_range(shape, start, min(start + len(shard), math.prod(shape))):
        values = shard[used : used + math.prod(sizes)].reshape(sizes)
        used += values.size
        if split:
            offset[split.dim] += split.group.rank * shape[split.dim]
            unpadded = slice(max(split.size - offset[split.dim], 0))
            values = values[(slice(None),) * split.dim + (unpadded,)]
        yield (offset[::-1], values.T) if entry.layer_form.transposed else (offset, values)
