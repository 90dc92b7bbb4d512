"""Matrix products, embeddings and attention.

A `PrecisionWrapper` or `Trainer` runs these and the convolutions in half precision: their operands
and results are rounded to it. Outside one, they compute in their inputs' dtype.
"""

from __future__ import annotations

import math

from polymp.distributed.mesh import current_mesh
from polymp.errors import SetupError, check_number
from polymp.interfaces.types import Tensor
from polymp.numerics.masks import FP16_MASK
from polymp.numerics.policy import downcast, upcast
from polymp.ops import activations, logic, reductions, tensors
from polymp.ops._checks import shape_of
from polymp.ops._indices import checked_indices
from polymp.ops.normalization import dropout as drop
from polymp.registry import backend

_MASKED = -1e30  # finite, so that a row with nothing to attend to does not become NaN


def matmul(x: Tensor, y: Tensor) -> Tensor:
    """Return the matrix product `x @ y`, in the precision in force.

    Args:
        x: A tensor of shape `[..., rows, inner]`.
        y: A tensor of shape `[..., inner, columns]`. The leading dimensions broadcast.

    Example:
        >>> polymp.to_numpy(ops.matmul(ops.ones([1, 3]), ops.ones([3, 2]))).tolist()
        [[3.0, 3.0]]
    """
    return downcast(backend().kernels.matmul(downcast(x), downcast(y)))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`, in the precision in force.

    Args:
        x: The input, of shape `[..., in]`.
        weight: The weight, of shape `[out, in]` on every backend.
        bias: A bias of shape `[out]`, or None.

    Raises:
        SetupError: The input's last dimension is not the weight's `in`.

    Example:
        >>> weight = polymp.tensor([[1.0, 0.0], [1.0, 1.0]])
        >>> polymp.to_numpy(ops.linear(polymp.tensor([[2.0, 3.0]]), weight)).tolist()
        [[2.0, 5.0]]
    """
    check_linear(x, weight)
    return downcast(backend().kernels.linear(downcast(x), downcast(weight), downcast(bias)))


def check_linear(x: Tensor, weight: Tensor) -> None:
    if shape_of(x)[-1:] != shape_of(weight)[1:]:
        raise SetupError(
            f"linear got an input of shape {shape_of(x)}, but its weight {shape_of(weight)} "
            f"needs {weight.shape[-1]} features."
        )


def embedding(ids: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """Look up the row of `weight` for each id.

    Args:
        ids: Integers of any shape, each from 0 to the number of rows less one.
        weight: The table, of shape `[rows, width]`.
        padding_idx: A row that gets no gradient. Its values are returned like any other's.

    Raises:
        SetupError: The ids are not integers, or one lies outside the table.

    Example:
        >>> table = polymp.tensor([[0.0, 1.0], [2.0, 3.0]])
        >>> polymp.to_numpy(ops.embedding(polymp.tensor([1, 0]), table)).tolist()
        [[2.0, 3.0], [0.0, 1.0]]
    """
    ids = checked_ids(ids, weight.shape[0])
    rows = backend().kernels.embedding(ids, weight)
    if padding_idx is not None:
        rows = without_gradient_at(rows, ids == padding_idx % weight.shape[0])
    return downcast(rows)


def checked_ids(ids: Tensor, count: int) -> Tensor:
    """Return an embedding's ids as int64, and refuse those outside a table of `count` rows."""
    if "int" not in tensors.dtype(ids):
        raise SetupError(f"embedding needs integer ids, but got {tensors.dtype(ids)}.")
    return checked_indices("An embedding's id", tensors.astype(ids, "int64"), count)


def without_gradient_at(rows: Tensor, is_padding: Tensor) -> Tensor:
    """Return `rows` with the same values, and no gradient where `is_padding` is true."""
    frozen = tensors.astype(tensors.unsqueeze(is_padding, -1), tensors.dtype(rows))
    return rows * (1 - frozen) + tensors.detach(rows) * frozen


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
    if not query.ndim == key.ndim == value.ndim == 4 or query.shape[1] % key.shape[1]:
        raise SetupError(
            "attention needs tensors of shape [batch, heads, length, width], where the key's "
            f"heads divide the query's, but got {shape_of(query)}, {shape_of(key)} and "
            f"{shape_of(value)}."
        )
    if dropout:
        check_number("dropout", dropout, 0, 1, bounds="[]")
    dropout = dropout if dropout and current_mesh().random.drops else 0.0
    query, key, value = downcast(query), downcast(key), downcast(value)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    bias = None if mask is None else _mask_bias(mask)
    if bias is not None and causal:  # fused kernels take one or the other
        bias, causal = bias + _causal_bias(query, key), False

    result = None
    if dropout < 1:  # a fused kernel would divide by 1 - dropout
        result = backend().kernels.fused_attention(query, key, value, causal, scale, bias, dropout)
    if result is None:
        return downcast(_unfused_attention(query, key, value, causal, scale, bias, dropout))
    return downcast(result if bias is None else _zero_masked_rows(result, bias))


def _unfused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    scale: float,
    bias: Tensor | None,
    dropout: float,
) -> Tensor:
    batch, heads, length, _ = query.shape

    def grouped_product(x: Tensor, y: Tensor) -> Tensor:
        # The heads of a group become more rows, so keys and values are never repeated.
        rows = tensors.reshape(x, (batch, y.shape[1], -1, x.shape[-1]))
        return tensors.reshape(backend().kernels.matmul(rows, y), (batch, heads, length, -1))

    scores = upcast(grouped_product(query * scale, tensors.transpose(key, 2, 3)))
    if bias is None:
        weights = activations.softmax(scores + _causal_bias(query, key) if causal else scores)
    else:
        weights = _zero_masked_rows(activations.softmax(scores + bias), bias)
    return grouped_product(tensors.astype(drop(weights, dropout), tensors.dtype(value)), value)


def _mask_bias(mask: Tensor) -> Tensor:
    """Turn a boolean or additive mask into finite terms to add to the scores."""
    if tensors.dtype(mask) == "bool":
        return logic.where(mask, 0.0, _MASKED)
    if tensors.dtype(mask) == "float16":  # which cannot hold `_MASKED`
        return logic.where(upcast(mask) <= FP16_MASK, _MASKED, upcast(mask))
    return logic.clamp(upcast(mask), min=_MASKED)


def _causal_bias(query: Tensor, key: Tensor) -> Tensor:
    rows, columns = tensors.arange(query.shape[2]), tensors.arange(key.shape[2])
    future = tensors.unsqueeze(columns, 0) > tensors.unsqueeze(rows, 1)
    dtype = "float64" if tensors.dtype(query) == "float64" else "float32"
    return tensors.astype(future, dtype) * _MASKED


def _zero_masked_rows(x: Tensor, bias: Tensor) -> Tensor:
    """Zero the rows of `x` whose query may attend to no key."""
    attends = reductions.amax(tensors.detach(bias), -1, keepdim=True) > _MASKED
    return x * tensors.astype(attends, tensors.dtype(x))
