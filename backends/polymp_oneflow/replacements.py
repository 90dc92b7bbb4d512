"""OneFlow's kernels, in the place of the operators that are slow as `polymp.ops` composes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import oneflow as flow
from oneflow import Tensor
from oneflow.nn import functional

from polymp import ops
from polymp.ops._checks import resized
from polymp.ops.tensors import filled_like, positions
from polymp_oneflow.private_kernels import index_select


def _extreme(name: str, x: Tensor, dims: list[int], keepdim: bool) -> Tensor | None:
    """OneFlow's amax passes over a NaN, and never gives less than the lowest finite number."""
    if ops.dtype(x) not in ("float32", "float64"):
        return None
    limit = float(np.finfo(ops.dtype(x)).max)
    worst, stand_in = (-math.inf, -limit) if name == "amax" else (math.inf, limit)
    is_worst, missing = x == worst, ops.isnan(x)
    result = getattr(flow, name)(ops.where(is_worst | missing, stand_in, x), dims, keepdim=keepdim)
    result = ops.where(ops.all(is_worst, dims, keepdim), worst, result)
    return ops.where(ops.any(missing, dims, keepdim), math.nan, result)


def _argsort(x: Tensor, dim: int) -> Tensor:
    """OneFlow's sort is not stable and misplaces a NaN, so sort again by keys that are distinct."""
    size, missing = x.shape[dim], ops.isnan(x)
    values = ops.where(missing, math.inf, x) if x.is_floating_point() else x
    order = flow.argsort(values, dim).long()
    ordered = ops.gather(values, dim, order)
    before = ops.cat([ops.narrow(ordered, dim, 0, 1), ops.slice(ordered, dim, 0, -1)], dim)
    ranks = ops.cumsum(ordered != before, dim) + ops.gather(
        ops.astype(missing, "int64"), dim, order
    )
    return ops.gather(order, dim, flow.argsort(ranks * size + order, dim))


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    output_padding: Sequence[int],
    groups: int,
    dilation: Sequence[int],
) -> Tensor | None:
    if any(extra >= step for extra, step in zip(output_padding, stride, strict=True)):
        return None
    run = functional.conv_transpose2d if x.ndim == 4 else functional.conv_transpose3d
    return run(x, weight, bias, stride, padding, output_padding, groups, dilation)


def _scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    # Its Python wrapper refuses a parameter.
    return flow.scatter_add(x * 1, dim, index, src * 1)


def _writers(index: Tensor, dim: int, size: int) -> Tensor:
    nobody = filled_like(index, resized(index, dim, size), -1)
    return flow.scatter(nobody, dim, index, index * 0 + positions(index, dim))


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "argsort": _argsort,
    "conv3d": functional.conv3d,
    "conv_transpose": _conv_transpose,
    "cumsum": flow.cumsum,
    "extreme": _extreme,
    "index_select": index_select,
    "scatter_add": _scatter_add,
    "writers": _writers,
}
