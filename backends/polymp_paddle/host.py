"""The operators that Paddle's CPU build is slow at, run by NumPy on the tensors' own memory.

NumPy's matmul is 2.5 times as fast as Paddle's on an AMD CPU. Paddle's oneDNN one is no faster than
NumPy's, and is private.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import paddle
from paddle import Tensor

from polymp.errors import UnsupportedError
from polymp.interfaces.types import Array, Shape
from polymp.native.arrays import array_at
from polymp.ops.dot_product_attention import sequence_spans
from polymp_paddle import private
from polymp_paddle.autograd import AUTOGRAD

# Below this many multiplications, the call costs more than it saves.
_SMALL_PRODUCT = 2**18

# NumPy must not warn of an overflow, which the loss scaler handles.
_ignoring_overflow = functools.partial(np.errstate, all="ignore")

_Place = tuple[slice, ...]


def supports(*tensors: Tensor) -> bool:
    """Tell whether NumPy can work on these tensors: eager, float32, on the CPU and not empty."""
    return paddle.in_dynamic_mode() and all(
        each.dtype == paddle.float32 and each.place.is_cpu_place() and 0 not in each.shape
        for each in tensors
    )


def matmul(x: Tensor, y: Tensor, transpose_y: bool = False) -> Tensor:
    fits = y.ndim == 2 and x.ndim >= 2 and x.shape[-1] == y.shape[transpose_y]
    if not (fits and supports(x, y)) or math.prod(x.shape[:-1] + y.shape) < _SMALL_PRODUCT:
        return paddle.matmul(x, y, transpose_y=transpose_y)
    needs_x, needs_y = not x.stop_gradient, not y.stop_gradient

    def forward(x: Tensor, y: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        matrix = _array(y).T if transpose_y else _array(y)
        return _product(_rows(x), matrix, [*x.shape[:-1], matrix.shape[1]]), [x, y]

    def backward(gradient: Tensor, x: Tensor, y: Tensor) -> list[Tensor | None]:
        x_gradient = matmul(gradient, y, not transpose_y) if needs_x else None
        if not needs_y:
            return [x_gradient, None]
        left, right = (gradient, x) if transpose_y else (x, gradient)
        if paddle.is_grad_enabled():  # for a gradient of the gradient
            return [x_gradient, paddle.matmul(left.flatten(0, -2), right.flatten(0, -2), True)]
        return [x_gradient, _product(_rows(left).T, _rows(right), y.shape)]

    return AUTOGRAD.custom_function(forward, backward, x, y)


def attention(
    operands: Sequence[Tensor],
    causal: bool,
    scale: float,
    starts: Tensor | None = None,
    window: int | None = None,
) -> Tensor:
    """`operands` are the query, key and value. With `starts`, their rows are packed."""
    (query, key, value), needed = operands, [not each.stop_gradient for each in operands]
    rows, heads, length, _ = query.shape
    places: list[_Place] = [np.s_[:, :, :]]
    shapes = [(rows, heads, length, key.shape[2])]
    if starts is not None:
        spans = sequence_spans(starts, length)
        places = [np.s_[row : row + 1, :, start:stop] for row, start, stop in spans]
        shapes = [(1, heads, stop - start, stop - start) for _, start, stop in spans]
    *offsets, total = itertools.accumulate(map(math.prod, shapes))

    def by_place(weights: Array) -> Iterator[tuple[_Place, Array]]:
        return zip(places, map(np.reshape, np.split(weights, offsets), shapes), strict=True)

    def grouped(of_queries: Array) -> Array:
        """Fold the query heads that share a key head into more rows."""
        return of_queries.reshape(len(of_queries), key.shape[1], -1, of_queries.shape[-1])

    @_ignoring_overflow()
    def forward(*operands: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        weights, result = map(
            private.empty_on_cpu, ([total], [rows, heads, length, value.shape[3]])
        )
        q, k, v, mixed = map(_array, (*operands, result))
        for at, scores in by_place(_array(weights)):
            np.matmul(grouped(q[at] * scale), k[at].swapaxes(2, 3), out=grouped(scores))
            if causal:
                hidden = np.full(scores.shape[2:], -np.inf, np.float32)
                scores += np.triu(hidden, 1) + (np.tril(hidden, -window) if window else 0)
            scores -= scores.max(-1, keepdims=True)
            np.exp(scores, out=scores)
            scores /= scores.sum(-1, keepdims=True)
            mixed[at] = (grouped(scores) @ v[at]).reshape(mixed[at].shape)
        return result, [*map(_contiguous, operands), weights]

    @_ignoring_overflow()
    def backward(gradient: Tensor, *kept: Tensor) -> list[Tensor | None]:
        if paddle.is_grad_enabled():
            raise UnsupportedError("As in PyTorch, fused attention has no second derivative.")
        found = [private.empty_on_cpu(each.shape) for each in kept[:3]]
        (q, k, v, all_weights), (of_q, of_k, of_v) = map(_array, kept), map(_array, found)
        for at, weights in by_place(all_weights):
            outer, weights = grouped(_array(gradient)[at]), grouped(weights)
            scores = outer @ v[at].swapaxes(2, 3)
            scores -= np.einsum("...i,...i", scores, weights)[..., None]
            scores *= weights
            scores *= scale
            of_q[at] = (scores @ k[at]).reshape(of_q[at].shape)
            np.matmul(scores.swapaxes(2, 3), grouped(q[at]), out=of_k[at])
            np.matmul(weights.swapaxes(2, 3), outer, out=of_v[at])
        return [each if is_needed else None for each, is_needed in zip(found, needed, strict=True)]

    return AUTOGRAD.custom_function(forward, backward, *operands)


@_ignoring_overflow()
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    result, values = _empty_with_array(x.shape)
    (a, b), cosines, sines = np.split(_array(x), 2, -1), _array(cos), _array(sin)
    np.concatenate([b, a], -1, out=values)
    values *= np.concatenate([-sines, sines], -1)
    values += _array(x) * np.concatenate([cosines, cosines], -1)
    return result


@_ignoring_overflow()
def _product(a: Array, b: Array, shape: Shape) -> Tensor:
    result, values = _empty_with_array(shape)
    np.matmul(a, b, out=values.reshape(*a.shape[:-1], b.shape[-1]))
    return result


def _empty_with_array(shape: Shape) -> tuple[Tensor, Array]:
    tensor = private.empty_on_cpu(shape)
    return tensor, _array(tensor)


def _contiguous(x: Tensor) -> Tensor:
    if x.is_contiguous():
        return x
    copy, values = _empty_with_array(x.shape)
    values[...] = _array(x)
    return copy


def _rows(x: Tensor) -> Array:
    return _array(x).reshape(-1, x.shape[-1])


def _array(x: Tensor) -> Array:
    """View a tensor's memory with its strides, since Paddle is slow to make one contiguous."""
    strides = tuple(4 * stride for stride in x.strides)
    return array_at(x.data_ptr(), tuple(x.shape), "<f4", x, strides)
