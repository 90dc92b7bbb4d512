"""Paddle's kernels, in the place of the operators that are slow as `polymp.ops` composes them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import functional

from polymp import ops
from polymp.ops.tensors import positions
from polymp_paddle.tensors import place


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
        return None  # Paddle refuses it, whatever the dilation
    run = functional.conv2d_transpose if x.ndim == 4 else functional.conv3d_transpose
    return run(x, weight, bias, stride, padding, output_padding, groups=groups, dilation=dilation)


def _scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return paddle.put_along_axis(x, index, src, dim, "add", broadcast=False)


def _writers(index: Tensor, dim: int, size: int) -> Tensor:
    nobody = paddle.full([*index.shape[:dim], size, *index.shape[dim + 1 :]], -1, "int64")
    own = ops.expand(positions(index, dim), index.shape)
    return paddle.put_along_axis(nobody, index, own, dim, broadcast=False)


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "argsort": lambda x, dim: paddle.argsort(x, dim, stable=True),
    "common_bits": paddle.bitwise_and,
    "conv3d": functional.conv3d,
    "conv_transpose": _conv_transpose,
    "cumsum": paddle.cumsum,
    "flip": paddle.flip,
    "index_select": lambda x, dim, index: paddle.index_select(x, index, dim),
    "rand": lambda shape, device: paddle.rand(list(shape), "float32", device=place(device)),
    "randn": lambda shape, device: paddle.randn(list(shape), "float32", device=place(device)),
    "scatter_add": _scatter_add,
    "writers": _writers,
}
