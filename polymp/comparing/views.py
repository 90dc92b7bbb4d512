"""Other arrangements in which a tensor is sketched, since a port may keep it in one of them.

A sketch cannot be transposed or cut afterwards. A view's name lists operations, with commas, in the
order in which they apply. Traces store the names, so they must never change their meaning.
"""

from __future__ import annotations

import re

import numpy as np

from polymp.comparing.sketch import Sketch
from polymp.interfaces.types import Array, Shape

TRANSPOSED = "transposed"
"""With the first two axes swapped."""
SQUEEZED = "squeezed"
"""Without the axes of length 1."""
THIRDS = ("first third", "second third", "last third")
"""Along the first axis, where packed attention has its queries, keys and values."""

_PACKED_NAME = re.compile(r"qkv|in_proj|c_attn|query_key_value", re.IGNORECASE)


def of_weight(name: str, shape: Shape, kind: str | None, is_initial: bool) -> list[str]:
    """Choose the views of a weight. One whose layer has a `kind` is in PyTorch's layout already."""
    has_rule, is_linear = kind is not None, kind == "linear"
    found: list[str] = []
    # A square weight with a rule is transposed only in step 0, to recognise a wrongly loaded one.
    if len(shape) == 2 and (not has_rule or (is_initial and shape[0] == shape[1])):
        found.append(TRANSPOSED)
    if not has_rule and 1 in shape and max(shape) > 1:
        found.append(SQUEEZED)
    is_thrice_as_long = len(shape) == 2 and shape[0] == 3 * shape[1]
    may_be_packed = (
        is_thrice_as_long or (is_linear and len(shape) == 1) or _PACKED_NAME.search(name)
    )
    if len(shape) == 2 and not has_rule and shape[1] == 3 * shape[0]:
        found += [f"{TRANSPOSED}, {third}" for third in THIRDS]
    elif len(shape) in (1, 2) and shape[0] % 3 == 0 and may_be_packed:
        found += THIRDS
    return found


def of_activation(shape: Shape) -> list[str]:
    """Choose an activation's views. One of [batch, time, *] and [time, batch, *] has both."""
    return [TRANSPOSED] if len(shape) == 3 and shape[0] >= shape[1] else []


def shape_in(view: str, shape: Shape) -> tuple[int, ...]:
    """Return the shape that a tensor has in a view."""
    for operation in view.split(", "):
        if operation == TRANSPOSED:
            shape = shape[1], shape[0], *shape[2:]
        elif operation == SQUEEZED:
            shape = [length for length in shape if length != 1]
        elif operation in THIRDS:
            shape = shape[0] // 3, *shape[1:]
        else:
            raise ValueError(f"unknown view {view!r}")
    return tuple(shape)


def array_in(view: str, array: Array) -> Array:
    """Return a whole array in a view, or as it is for the empty name. They share their memory."""
    for operation in filter(None, view.split(", ")):
        if operation in THIRDS:
            array = np.split(array, 3)[THIRDS.index(operation)]
        else:
            array = array.swapaxes(0, 1) if operation == TRANSPOSED else array.squeeze()
    return array


def sketch_in(view: str, shape: Shape, offset: Shape, box: Array, salt: int = 0) -> Sketch:
    """Sketch what a view has of the box that begins at `offset` in a tensor of this shape."""
    for operation in view.split(", "):
        before, shape = shape, shape_in(operation, shape)
        if operation == TRANSPOSED:
            offset, box = (offset[1], offset[0], *offset[2:]), np.swapaxes(box, 0, 1)
        elif operation == SQUEEZED:
            kept = [axis for axis, length in enumerate(before) if length != 1]
            offset, box = [offset[axis] for axis in kept], box.reshape([box.shape[a] for a in kept])
        else:
            start = THIRDS.index(operation) * shape[0] - offset[0]  # in the box's rows
            box = box[max(start, 0) : max(start + shape[0], 0)]
            offset = max(-start, 0), *offset[1:]
    return Sketch.of(box, offset, salt, shape)
