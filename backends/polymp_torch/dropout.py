"""Stand-ins for PyTorch's dropout functions, which its layers call by these names."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from polymp import ops
from polymp.ops.random import alpha_dropped, channel_shape, dropped

_fused_attention = functional.scaled_dot_product_attention


def _dropout(
    spatial_dims: int, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    # dropout2d never takes its input for a single sample.
    shape = channel_shape(input, input.ndim - 2 if spatial_dims == 2 else spatial_dims)
    return _result(input, dropped(input, p, training, shape), inplace)


def _alpha_dropout(
    by_channel: bool, input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    return _result(input, alpha_dropped(input, p, training, by_channel), inplace)


def _result(x: Tensor, result: Tensor, inplace: bool) -> Tensor:
    return x.copy_(result) if inplace and result is not x else result


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    if not dropout_p or query.ndim not in (3, 4):
        return _fused_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    operands: list[Any] = [query, key, value, attn_mask]
    if query.ndim == 3:  # one head
        operands = [x.unsqueeze(1) if x is not None and x.ndim == 3 else x for x in operands]
    heads: Tensor = ops.attention(
        *operands, causal=is_causal, dropout=dropout_p, scale=options.get("scale")
    )
    return heads.squeeze(1) if query.ndim == 3 else heads


_BY_NAME: dict[str, Callable[..., Tensor]] = {
    "dropout": functools.partial(_dropout, 0),
    **{f"dropout{dims}d": functools.partial(_dropout, dims) for dims in (1, 2, 3)},
    "alpha_dropout": functools.partial(_alpha_dropout, False),
    "feature_alpha_dropout": functools.partial(_alpha_dropout, True),
    "scaled_dot_product_attention": _attention,
}
DROPOUT_FUNCTIONS = [(functional, name, function) for name, function in _BY_NAME.items()]
