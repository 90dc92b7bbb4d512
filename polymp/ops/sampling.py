"""Reading an image at points that a tensor gives."""

from __future__ import annotations

import itertools
from typing import Literal

from polymp.errors import SetupError, check_choice
from polymp.interfaces.types import Tensor
from polymp.numerics.policy import upcast
from polymp.ops import elementwise, indexing, tensors
from polymp.ops._checks import shape_of
from polymp.ops._promotion import cast_like
from polymp.ops._replaceable import replaceable
from polymp.ops.activations import hardtanh
from polymp.ops.arithmetic import fmod
from polymp.ops.logic import where
from polymp.ops.resizing import filter_weights


def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """Read images between their pixels, in at least float32, as PyTorch's `grid_sample` does.

    Args:
        x: Images of shape `[batch, channels, height, width]`.
        grid: Points of shape `[batch, rows, columns, 2]`: across and then down, each from -1 to 1.
        mode: "bilinear", "nearest" or "bicubic".
        padding_mode: What lies outside the image: "zeros", its "border" or its "reflection".
        align_corners: Whether -1 and 1 are the centres of the outer pixels, and not their edges.

    Raises:
        SetupError: The shapes do not fit, or a mode is unknown.
    """
    check_choice("mode", mode, ("bilinear", "nearest", "bicubic"))
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    if not x.ndim == grid.ndim == 4 or shape_of(grid)[::3] != (x.shape[0], 2):
        raise SetupError(
            "grid_sample needs images [batch, channels, height, width] and a grid "
            f"[batch, rows, columns, 2], but got {shape_of(x)} and {shape_of(grid)}."
        )
    x = upcast(x)
    return _grid_sample(x, cast_like(grid, x), mode, padding_mode, bool(align_corners))


@replaceable
def _grid_sample(x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    batch, channels, height, width = x.shape
    points, pixels = tensors.reshape(grid, [batch, 1, -1, 2]), tensors.flatten(x, 2)
    across, down = (
        _neighbours(indexing.select(points, 3, at), size, mode, padding, align_corners)
        for at, size in enumerate((width, height))
    )
    terms = []
    for (row, row_weight), (column, column_weight) in itertools.product(down, across):
        index = tensors.expand(row * width + column, [batch, channels, points.shape[2]])
        terms.append(indexing.gather(pixels, 2, index) * (row_weight * column_weight))
    return tensors.reshape(sum(terms[1:], terms[0]), [batch, channels, *grid.shape[1:3]])


def _neighbours(
    point: Tensor, size: int, mode: str, padding: str, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Return the index and the weight of each pixel near the points, along one dimension."""

    def folded(at: Tensor) -> Tensor:
        if padding == "reflection" and size > 1:
            low, span = (0.0, size - 1) if align_corners else (-0.5, size)
            at = low + span - elementwise.abs(fmod(elementwise.abs(at - low), 2 * span) - span)
        return at if padding == "zeros" else hardtanh(at, 0.0, size - 1.0)

    at = (point + 1) / 2 * (size - 1) if align_corners else ((point + 1) * size - 1) / 2
    if mode == "bicubic":
        first = elementwise.floor(tensors.detach(at))
        near = [(folded(first + n), filter_weights(first + n - at, True)) for n in range(-1, 3)]
    elif mode == "bilinear":
        first = elementwise.floor(tensors.detach(at := folded(at)))
        near = [(first, first + 1 - at), (first + 1, at - first)]
    else:
        near = [(elementwise.round(folded(at)), tensors.filled_like(at, at.shape, 1))]
    result = []
    for pixel, weight in near:
        is_inside = (-pixel <= 0) & (pixel < size)  # false for a NaN on every framework
        index = tensors.astype(where(is_inside, tensors.detach(pixel), 0.0), "int64")
        result.append((index, where(is_inside, weight, 0.0)))
    return result
