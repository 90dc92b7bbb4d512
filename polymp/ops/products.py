"""The operators that run in the precision in force: operands and results are rounded to it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.numerics.policy import downcast, upcast
from polymp.ops import arithmetic, tensors
from polymp.ops._checks import pair, shape_of
from polymp.ops._indices import checked_indices
from polymp.ops.normalization import dropout as drop
from polymp.registry import backend

_MASKED = -1e30  # finite, so that a row with nothing to attend to does not become NaN


def matmul(x: Tensor, y: Tensor) -> Tensor:
    """`x @ y`, in the precision in force."""
    return downcast(backend().kernels.matmul(downcast(x), downcast(y)))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, with a weight of shape `[out, in]`."""
    check_linear(x, weight)
    return downcast(backend().kernels.linear(downcast(x), downcast(weight), downcast(bias)))


def check_linear(x: Tensor, weight: Tensor) -> None:
    if shape_of(x)[-1:] != shape_of(weight)[1:]:
        raise SetupError(
            f"linear got an input of shape {shape_of(x)}, but its weight {shape_of(weight)} "
            f"needs {weight.shape[-1]} features."
        )


def embedding(ids: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight`. Row `padding_idx` gets no gradient."""
    ids = checked_ids(ids, weight.shape[0])
    rows = backend().kernels.embedding(ids, weight)
    if padding_idx is not None:
        rows = without_gradient_at(rows, ids == padding_idx % weight.shape[0])
    return downcast(rows)


def checked_ids(ids: Tensor, count: int) -> Tensor:
    if "int" not in tensors.dtype(ids):
        raise SetupError(f"embedding needs integer ids, but got {tensors.dtype(ids)}.")
    return checked_indices("An embedding's id", tensors.astype(ids, "int64"), count)


def without_gradient_at(rows: Tensor, is_padding: Tensor) -> Tensor:
    frozen = tensors.astype(tensors.unsqueeze(is_padding, -1), tensors.dtype(rows))
    return rows * (1 - frozen) + tensors.detach(rows) * frozen


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """Over `[batch, channels, height, width]`."""
    if x.ndim != 4 or x.shape[1] != weight.shape[1] * groups:
        raise SetupError(
            f"conv2d got an input of shape {shape_of(x)}, but needs "
            f"[batch, {weight.shape[1] * groups}, height, width]."
        )
    geometry = pair("stride", stride), pair("padding", padding, 0), pair("dilation", dilation)
    return downcast(
        backend().kernels.conv2d(downcast(x), downcast(weight), downcast(bias), *geometry, groups)
    )


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
) -> Tensor:
    """Over `[batch, channels, length]`."""
    image, kernel = tensors.unsqueeze(x, 2), tensors.unsqueeze(weight, 2)
    result = conv2d(image, kernel, bias, (1, stride), (0, padding), (1, dilation), groups)
    return tensors.squeeze(result, 2)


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
    """Scaled dot-product attention over tensors of shape `[batch, heads, length, width]`.

    Keys and values may have fewer heads than the query (grouped-query attention). A boolean mask
    is True where a position may attend; a floating one is added to the scores. A position that
    may attend to nothing gives zeros.
    """
    if not query.ndim == key.ndim == value.ndim == 4 or query.shape[1] % key.shape[1]:
        raise SetupError(
            "attention needs tensors of shape [batch, heads, length, width], where the key's "
            f"heads divide the query's, but got {shape_of(query)}, {shape_of(key)} and "
            f"{shape_of(value)}."
        )
    kernels = backend().kernels
    query, key, value = downcast(query), downcast(key), downcast(value)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    if mask is None and not dropout:
        fused = kernels.fused_attention(query, key, value, causal, scale)
        if fused is not None:
            return downcast(fused)

    batch, heads, length, _ = query.shape

    def grouped_product(x: Tensor, y: Tensor) -> Tensor:
        # The heads of a group become more rows, so keys and values are never repeated.
        rows = tensors.reshape(x, (batch, y.shape[1], -1, x.shape[-1]))
        return tensors.reshape(kernels.matmul(rows, y), (batch, heads, length, -1))

    scores = upcast(grouped_product(query * scale, tensors.transpose(key, 2, 3)))
    weights = drop(_masked_softmax(scores, mask, causal), dropout)
    return downcast(grouped_product(tensors.astype(weights, tensors.dtype(value)), value))


def _masked_softmax(scores: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    bias = None
    if mask is not None:
        is_boolean = tensors.dtype(mask) == "bool"
        bias = arithmetic.where(mask, 0.0, _MASKED) if is_boolean else upcast(mask)
        bias = arithmetic.clamp(bias, min=_MASKED)
    if causal:
        rows, columns = (tensors.arange(size) for size in shape_of(scores)[2:])
        future = tensors.unsqueeze(columns, 0) > tensors.unsqueeze(rows, 1)
        hidden = tensors.astype(future, tensors.dtype(scores)) * _MASKED
        bias = hidden if bias is None else bias + hidden
    if bias is None:
        return arithmetic.softmax(scores)
    weights = arithmetic.softmax(scores + bias)
    if mask is None:
        return weights
    attends = arithmetic.amax(tensors.detach(bias), -1, keepdim=True) > _MASKED
    return weights * tensors.astype(attends, tensors.dtype(weights))
