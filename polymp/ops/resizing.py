"""Resizing by interpolation, one dimension at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

from polymp.errors import SetupError, check_choice
from polymp.interfaces.types import Tensor
from polymp.numerics.policy import upcast
from polymp.ops import elementwise, reductions, tensors
from polymp.ops._checks import Size, per_dim, resized, shape_of
from polymp.ops._promotion import as_floating, cast_like
from polymp.ops._replaceable import replaceable
from polymp.ops._windows import adaptive_mean
from polymp.ops.indexing import take
from polymp.ops.logic import clamp, where

Mode: TypeAlias = Literal[
    "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area"
]
_DIMS_OF = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}


def interpolate(
    x: Tensor,
    size: Size | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: Mode = "nearest",
    align_corners: bool | None = None,
    *,
    antialias: bool = False,
) -> Tensor:
    """Resize the one to three dimensions after `[batch, channels]`, as PyTorch's function does.

    Args:
        x: The tensor to resize.
        size: The new sizes: one integer for all, or one for each.
        scale_factor: In place of `size`, the factor on each, of which the result is rounded down.
        mode: "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic" or "area".
        align_corners: For the linear and cubic modes, line up the centres of the corner pixels, and
            not their outer edges.
        antialias: For "bilinear" and "bicubic", widen the filter when shrinking, as Pillow does.

    Raises:
        SetupError: Not exactly one of `size` and `scale_factor` is given, or a setting does not fit
            the mode or the shape.

    Example:
        >>> x = polymp.tensor([[[0.0, 4.0]]])
        >>> polymp.to_numpy(ops.interpolate(x, 4, mode="linear")).tolist()
        [[[0.0, 1.0, 3.0, 4.0]]]
    """
    check_choice("mode", mode, get_args(Mode))
    dims = x.ndim - 2
    if dims not in (1, 2, 3) or dims != _DIMS_OF.get(mode, dims):
        raise SetupError(f"interpolate cannot resize the shape {shape_of(x)} in {mode} mode.")
    if (align_corners and mode not in _DIMS_OF) or (antialias and _DIMS_OF.get(mode) != 2):
        raise SetupError(f"{'antialias' if antialias else 'align_corners'} is not for {mode} mode.")
    if (size is None) == (scale_factor is None):
        raise SetupError("interpolate needs either size or scale_factor, and not both.")
    factors = None
    if scale_factor is not None:
        factors = (
            list(scale_factor) if isinstance(scale_factor, Sequence) else [scale_factor] * dims
        )
        if len(factors) != dims:
            raise SetupError(f"scale_factor is {scale_factor}; it must be one number or {dims}.")
        size = [math.floor(old * by) for old, by in zip(x.shape[2:], factors, strict=True)]
    sizes = per_dim("size", size or 0, dims)
    if mode == "area":
        return adaptive_mean(x, dims, sizes)
    values = x if mode.startswith("nearest") else upcast(as_floating(x))
    y = _interpolate(values, sizes, factors, mode, bool(align_corners), antialias)
    return cast_like(y, x) if "float" in tensors.dtype(x) else y


def filter_weights(distance: Tensor, is_cubic: bool, sharpness: float = -0.75) -> Tensor:
    """Return a pixel's weight at each distance, which is 0 from 1 on, or from 2 on if cubic."""
    d, a = elementwise.abs(distance), sharpness
    if not is_cubic:
        return clamp(1 - d, 0.0)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return where(d < 1, near, where(d < 2, far, 0.0))


@replaceable
def _interpolate(
    x: Tensor,
    sizes: Sequence[int],
    factors: Sequence[float] | None,
    mode: str,
    align_corners: bool,
    antialias: bool,
) -> Tensor:
    for at, new in reversed(list(enumerate(sizes))):
        dim, old = at + 2, x.shape[at + 2]
        step = 1 / factors[at] if factors else old / new  # between new pixels, in old ones
        if align_corners:
            step = (old - 1) / (new - 1) if new > 1 else 0.0
        if new == old and (step == 1 or antialias or "linear" in mode):
            continue
        # PyTorch works out the places in float32, which decides the nearest pixel in a near tie.
        places = tensors.arange(new, "float64" if tensors.dtype(x) == "float64" else "float32")
        if mode.startswith("nearest"):
            nearest = (places if mode == "nearest" else places + 0.5) * step
            x = take(x, dim, clamp(tensors.astype(nearest, "int64"), max=old - 1))
        else:
            centres = (
                places * step if align_corners and not antialias else (places + 0.5) * step - 0.5
            )
            x = _filtered(x, dim, centres, mode == "bicubic", max(step, 1) if antialias else None)
    return x


def _filtered(x: Tensor, dim: int, centres: Tensor, is_cubic: bool, blur: float | None) -> Tensor:
    """Return the weighted sum of the pixels around each centre. `blur` widens the filter.

    Past the edge the last pixel repeats, except that antialiasing leaves those places out.
    """
    radius, last = math.ceil((2 if is_cubic else 1) * (blur or 1)), x.shape[dim] - 1
    centres = tensors.unsqueeze(centres, 1)
    pixels = elementwise.floor(centres) + cast_like(tensors.arange(2 * radius) + (1 - radius), x)
    inside = clamp(pixels, 0, last)
    if blur is None:
        weights = filter_weights(pixels - centres, is_cubic)
    else:
        weights = filter_weights((pixels - centres) / blur, is_cubic, sharpness=-0.5)
        weights = where(pixels == inside, weights, 0.0)
        weights = weights / reductions.sum(weights, 1, keepdim=True)
    terms = take(x, dim, tensors.astype(inside, "int64"))
    terms = tensors.reshape(terms, resized(x, dim, *weights.shape))
    weights = tensors.reshape(weights, [*weights.shape, *[1] * (x.ndim - 1 - dim)])
    return reductions.sum(terms * weights, dim + 1)
