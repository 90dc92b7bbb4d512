"""Scaled dot-product attention, over a batch of sequences or over rows that pack several."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from polymp.distributed.mesh import current_mesh
from polymp.errors import SetupError, check_integer, check_number
from polymp.interfaces.types import Tensor
from polymp.numerics.fusion import is_inside_compiled_layer
from polymp.numerics.masks import FP16_MASK
from polymp.numerics.policy import product, upcast
from polymp.ops import activations, logic, reductions, tensors
from polymp.ops._checks import shape_of
from polymp.ops.random import dropped
from polymp.registry import backend

_MASKED = -1e30  # finite, so that a row with nothing to attend to does not become NaN


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """Compute scaled dot-product attention over tensors of shape `[batch, heads, length, width]`.

    It uses the backend's fused kernel where there is one, and that has no second derivative. A
    query that may attend to no key gives zeros.

    Args:
        query: The queries.
        key: The keys. They may have fewer heads than the query (grouped-query attention).
        value: The values, with the keys' heads and length.
        mask: A tensor that broadcasts to `[batch, heads, query length, key length]`. A boolean
            mask is True where a query may attend. A floating one is added to the scores, and
            forbids a key with -1e30 or less, or in float16 with -49152 or less.
        causal: Whether query i sees only the keys 0 to i. It may be combined with `mask`.
        dropout: The probability of dropping each attention weight. Pass 0 for evaluation.
        scale: The factor on the scores; `1 / sqrt(width)` by default.

    Raises:
        SetupError: A tensor does not have four dimensions, the key's heads do not divide the
            query's, or `dropout` is not between 0 and 1.

    Example:
        >>> same, values = ops.ones([1, 1, 2, 1]), polymp.tensor([[[[2.0], [4.0]]]])
        >>> polymp.to_numpy(ops.attention(same, same, values, causal=True)).ravel().tolist()
        [2.0, 3.0]
    """
    scale, dropout = _checked_settings(query, key, value, scale, dropout)
    bias = None if mask is None else _mask_bias(mask)
    if bias is not None and causal:  # fused kernels take one or the other
        bias, causal = bias + _causal_bias(query, key), False

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        result = _attend(query, key, value, causal, scale, bias, dropout)
        return result if bias is None else _zero_masked_rows(result, bias)

    return product(attend, query, key, value)


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    *,
    window: int | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """Compute causal attention over rows that each hold several sequences, one after the other.

    No sequence sees another. PyTorch on a card runs one variable-length kernel, OneFlow's graph
    masks each row's scores, and everything else takes one sequence at a time.

    Args:
        query: The queries, of shape `[batch, heads, length, width]`.
        key: The keys, of the same length. They may have fewer heads than the query.
        value: The values, with the keys' heads and length.
        starts: Integers of shape `[batch, sequences]`: where in its row each sequence begins. One
            always begins at 0. Repeats are ignored, so a row with fewer sequences is filled with 0.
        window: How many keys a query sees at most, its own included.
        dropout: As for `attention`, and so is `scale`.

    Raises:
        SetupError: The shapes do not fit, `starts` are not integers, or a setting is out of range.

    Example:
        >>> same, values = ops.ones([1, 1, 3, 1]), polymp.tensor([[[[2.0], [4.0], [7.0]]]])
        >>> mixed = ops.packed_attention(same, same, values, starts=polymp.tensor([[0, 2]]))
        >>> polymp.to_numpy(mixed).ravel().tolist()
        [2.0, 3.0, 7.0]
    """
    scale, dropout = _checked_settings(query, key, value, scale, dropout)
    rows, _, length, _ = shape_of(query)
    _check_starts(starts, rows)
    if key.shape[2] != length:
        raise SetupError(f"packed_attention got {length} queries, but {key.shape[2]} keys.")
    if window is not None:
        check_integer("window", window)
    attend = functools.partial(_attend_packed, starts, window, scale, dropout)
    return product(attend, query, key, value)


def _attend_packed(
    starts: Tensor,
    window: int | None,
    scale: float,
    dropout: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    rows, length = query.shape[0], query.shape[2]
    fuse, may_fuse = backend().kernels.fused_packed_attention, _may_fuse(dropout)
    fused = fuse(query, key, value, starts, window, scale, dropout) if may_fuse else None
    if fused is not None:
        return fused
    # A trace has no values, and a keyed mask goes by the place in the whole row.
    if backend().runtime.is_tracing() or is_inside_compiled_layer() or not may_fuse:
        bias = _packing_bias(query, Packing.of(starts, rows, length).positions, window)
        return _attend(query, key, value, False, scale, bias, dropout)
    lengths = [stop - start for _, start, stop in sequence_spans(starts, length)]
    pieces = (tensors.read_only_split(_as_rows(x, 1), lengths, 2) for x in (query, key, value))
    results = []
    for q, k, v in zip(*pieces, strict=True):
        outside = _packing_bias(q, None, window) if window and window < q.shape[2] else None
        results.append(_attend(q, k, v, outside is None, scale, outside, dropout))
    return _as_rows(tensors.cat(results, 2), rows)


class Packing(NamedTuple):
    """Where the sequences lie in `[batch, length]` rows that each hold several."""

    starts: Tensor
    """As for `packed_attention`."""
    positions: Tensor
    """Each token's position in its own sequence."""

    @staticmethod
    def of(starts: Tensor, rows: int, length: int) -> Packing:
        _check_starts(starts, rows)
        places = tensors.arange(length, "float32")
        begins = tensors.unsqueeze(tensors.astype(starts, "float32"), 2)
        passed = begins * tensors.astype((begins > 0) & (begins <= places), "float32")
        positions = places - backend().kernels.reduce("amax", passed, [1], False)
        return Packing(starts, tensors.astype(positions, "int64"))


def sequence_spans(starts: Tensor, length: int) -> list[tuple[int, int, int]]:
    """Read each sequence's row, and where in that it starts and stops. It waits for a card."""
    by_row = enumerate(backend().tensors.to_numpy(starts).clip(0, length).tolist())
    return [
        (n, *span) for n, row in by_row for span in itertools.pairwise(sorted({0, *row, length}))
    ]


def _as_rows(x: Tensor, rows: int) -> Tensor:
    """Lay the tokens of `[batch, heads, length, width]` out in that many rows."""
    if x.shape[0] == rows:
        return x
    by_token = tensors.reshape(tensors.transpose(x, 1, 2), (rows, -1, x.shape[1], x.shape[3]))
    return tensors.transpose(by_token, 1, 2)


def _check_starts(starts: Tensor, rows: int) -> None:
    if starts.ndim != 2 or starts.shape[0] != rows or "int" not in tensors.dtype(starts):
        raise SetupError(
            f"starts must be integers of shape [{rows}, sequences], but are "
            f"{tensors.dtype(starts)} of shape {shape_of(starts)}."
        )


def _checked_settings(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, dropout: float
) -> tuple[float, float]:
    """Return the scale and the dropout rate that are in force."""
    if not query.ndim == key.ndim == value.ndim == 4 or query.shape[1] % key.shape[1]:
        raise SetupError(
            "attention needs tensors of shape [batch, heads, length, width], where the key's "
            f"heads divide the query's, but got {shape_of(query)}, {shape_of(key)} and "
            f"{shape_of(value)}."
        )
    if dropout:
        check_number("dropout", dropout, 0, 1, bounds="[]")
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    return scale, dropout if dropout and current_mesh().random.drops else 0.0


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    scale: float,
    bias: Tensor | None,
    dropout: float,
) -> Tensor:
    """`Kernels.fused_attention`, or the same from products if that declines."""
    if _may_fuse(dropout):
        fused = backend().kernels.fused_attention(query, key, value, causal, scale, bias, dropout)
        if fused is not None:
            return fused
    batch, heads, length, _ = query.shape

    def grouped_product(x: Tensor, y: Tensor) -> Tensor:
        # The heads of a group become more rows, so keys and values are never repeated.
        rows = tensors.reshape(x, (batch, y.shape[1], -1, x.shape[-1]))
        return tensors.reshape(backend().kernels.matmul(rows, y), (batch, heads, length, -1))

    scores = upcast(grouped_product(query * scale, tensors.transpose(key, 2, 3)))
    bias = _causal_bias(query, key) if causal else bias
    weights = activations.softmax(scores if bias is None else scores + bias)
    weights = dropped(weights, dropout, split_axis=1)
    return grouped_product(tensors.astype(weights, tensors.dtype(value)), value)


def _may_fuse(dropout: float) -> bool:
    """A fused kernel draws its own masks, and divides by `1 - dropout`."""
    return not dropout or (dropout < 1 and not current_mesh().random.keyed)


def _mask_bias(mask: Tensor) -> Tensor:
    """Turn a boolean or additive mask into finite terms to add to the scores."""
    if tensors.dtype(mask) == "bool":
        return logic.where(mask, 0.0, _MASKED)
    if tensors.dtype(mask) == "float16":  # which cannot hold `_MASKED`
        return logic.where(upcast(mask) <= FP16_MASK, _MASKED, upcast(mask))
    return logic.clamp(upcast(mask), min=_MASKED)


def _causal_bias(query: Tensor, key: Tensor) -> Tensor:
    rows, columns = tensors.arange(query.shape[2]), tensors.arange(key.shape[2])
    return _as_bias(tensors.unsqueeze(columns, 0) > tensors.unsqueeze(rows, 1), query)


def _packing_bias(query: Tensor, positions: Tensor | None, window: int | None) -> Tensor:
    """Hide the future, what has left the window, and what lies before a query's own sequence."""
    length = query.shape[2]
    places = tensors.arange(length, "float32")
    behind = tensors.unsqueeze(places, 1) - places
    hidden = behind < 0 if window is None else (behind < 0) | (behind >= window)
    if positions is not None:
        reach = tensors.reshape(tensors.astype(positions, "float32"), (-1, 1, length, 1))
        hidden = hidden | (behind > reach)
    return _as_bias(hidden, query)


def _as_bias(hidden: Tensor, query: Tensor) -> Tensor:
    dtype = "float64" if tensors.dtype(query) == "float64" else "float32"
    return tensors.astype(hidden, dtype) * _MASKED


def _zero_masked_rows(x: Tensor, bias: Tensor) -> Tensor:
    """Zero the rows of `x` whose query may attend to no key."""
    attends = reductions.amax(tensors.detach(bias), -1, keepdim=True) > _MASKED
    return x * tensors.astype(attends, tensors.dtype(x))
