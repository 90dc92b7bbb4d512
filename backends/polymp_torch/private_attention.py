"""Attention over packed sequences, on the kernels behind `scaled_dot_product_attention`.

The public `varlen_attn` has no dropout, no float32 and no CPU kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from polymp.numerics.fusion import is_inside_compiled_layer
from polymp.ops.dot_product_attention import sequence_spans
from polymp.registry import backend
from polymp_torch.attention import has_flash

_ATEN = torch.ops.aten
_CAUSAL = 1  # the memory-efficient kernel's number for that mask


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    window: int | None,
    scale: float,
    dropout: float,
) -> Tensor | None:
    """Implement `Kernels.fused_packed_attention`."""
    if not query.dtype == key.dtype == value.dtype or query.shape[3] != value.shape[3]:
        return None
    if not query.is_cpu:
        return _on_a_card(query, key, value, starts, window, scale, dropout)
    if dropout or not is_inside_compiled_layer():
        return None
    return _in_compiled_cpu_code(query, key, value, starts, window, scale)


def _on_a_card(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    window: int | None,
    scale: float,
    dropout: float,
) -> Tensor | None:
    """The row's length stands in for the longest sequence's, which only the card knows."""
    rows, heads, length, width = query.shape
    # The memory-efficient kernel's backward pass forgets a window, and old cards lack its bf16.
    has_other = query.dtype in (torch.float32, torch.float16) and (window or length) >= length
    if width % 8 or not (has_flash(query) or has_other):
        return None
    bounds = _cumulative_lengths(starts, length)
    q, k, v = (x.transpose(1, 2).flatten(0, 1).contiguous() for x in (query, key, value))
    sizes = bounds, bounds, length, length
    if has_flash(query):
        sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        flash = _ATEN._flash_attention_forward
        result = flash(q, k, v, *sizes, dropout, True, False, scale=scale, **sides)[0]
    else:
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
        # With a scale of its own, this kernel's backward pass cannot be traced.
        operands = q[None] * (scale * width**0.5), k[None], v[None]
        result = _ATEN._efficient_attention_forward(
            *operands, None, *sizes, dropout, _CAUSAL, True
        )[0]
    return result.view(rows, length, heads, width).transpose(1, 2)


def _cumulative_lengths(starts: Tensor, length: int) -> Tensor:
    """Where each sequence begins in the rows laid end to end, and where the last one ends."""
    edges = torch.arange(len(starts) + 1, device=starts.device) * length
    inner = starts.clamp(0, length) + edges[:-1, None]
    return torch.cat([edges, inner.flatten()]).sort().values.int()


def _in_compiled_cpu_code(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, window: int | None, scale: float
) -> Tensor:
    """A trace cannot loop over the sequences, so each pass is an opaque operator that does."""
    operators, settings = _operators(), (window, scale)

    def forward(*operands: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        result, log_totals = operators.packed_attention([*operands], starts, *settings)
        return result, [*operands, result, log_totals]

    def backward(*tensors: Tensor) -> Sequence[Tensor]:
        return operators.packed_attention_backward([*tensors], starts, *settings)

    wide = (x.float() if x.element_size() < 4 else x for x in (query, key, value))
    result: Tensor = backend().autograd.custom_function(forward, backward, *wide)
    return result.to(value.dtype)


def _results_like(tensors: Sequence[Tensor], *_: object) -> list[Tensor]:
    return [tensors[0].new_empty(shape) for shape in (tensors[0].shape, tensors[0].shape[:3])]


def _gradients_like(tensors: Sequence[Tensor], *_: object) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in tensors[1:4]]


def _by_sequence(
    kernel: Any,
    outputs_like: Any,
    tensors: Sequence[Tensor],
    starts: Tensor,
    window: int | None,
    scale: float,
) -> list[Tensor]:
    outputs = outputs_like(tensors)
    for row, start, stop in sequence_spans(starts, tensors[0].shape[2]):
        mask, place = None, (slice(row, row + 1), slice(None), slice(start, stop))
        if window and window < stop - start:
            mask = tensors[0].new_full((stop - start,) * 2, -torch.inf).tril(-window)
        parts = kernel(
            *(x[place].contiguous() for x in tensors), 0.0, True, attn_mask=mask, scale=scale
        )
        for output, part in zip(outputs, parts, strict=True):
            output[place] = part
    return outputs


@functools.cache
def _operators() -> Any:
    """Defined on first use, since a custom operator imports the compiler."""
    schema = "(Tensor[] tensors, Tensor starts, int? window, float scale) -> Tensor[]"
    for suffix, outputs_like in ("", _results_like), ("_backward", _gradients_like):
        kernel = getattr(_ATEN, f"_scaled_dot_product_flash_attention_for_cpu{suffix}")
        name, run = (
            f"polymp::packed_attention{suffix}",
            functools.partial(_by_sequence, kernel, outputs_like),
        )
        torch.library.custom_op(name, run, mutates_args=(), schema=schema).register_fake(
            outputs_like
        )
    return torch.ops.polymp
