"""Attention through `scaled_dot_product_attention`, with inputs that its fused kernels accept.

PyTorch silently takes its unfused "math" kernel for anything else. On a CPU it always does so for
dropout, and for a bias that needs a gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from polymp_torch.tracing import is_tracing

# Up to this key length, a CPU's bf16 attention is slower than casting and its float32 one.
_SHORT_KEY_LENGTH = 512
_FLASH_WIDTH = 192  # wider heads have no backward kernel with dropout on some cards
# A bias whose neighbouring values lie this far apart rounds a score away, as -1e9 does in float32.
_ABSORBING_SPACING = 16
# cuDNN's kernel makes a new plan for each length, which takes far longer than a token.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    scale: float,
    bias: Tensor | None,
    dropout: float,
) -> Tensor | None:
    """Implement `Kernels.fused_attention`."""
    if query.is_cpu and query.dtype == torch.bfloat16 and key.shape[2] <= _SHORT_KEY_LENGTH:
        with torch.autocast("cpu", enabled=False):
            wide = query.float(), key.float(), value.float()
            return _attend(*wide, causal, scale, bias, dropout).to(value.dtype)
    if value.dtype != query.dtype and not torch.is_autocast_enabled(query.device.type):
        return None
    if query.is_cuda and torch.is_inference_mode_enabled():  # generating: each key length is new
        with sdpa_kernel(_WITHOUT_CUDNN):
            return _attend(query, key, value, causal, scale, bias, dropout)
    return _attend(query, key, value, causal, scale, bias, dropout)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    scale: float,
    bias: Tensor | None,
    dropout: float,
) -> Tensor:
    heads = query.shape[1]
    if bias is not None:
        query, bias = _with_rows_shifted(query, bias, key.shape[2])
    if not _fuses_grouped_heads(query, key, causal, bias):
        key, value = _repeated(key, heads), _repeated(value, heads)
    options = {"scale": scale, "enable_gqa": key.shape[1] != heads}

    def attend(*inputs: Tensor | None) -> Tensor:
        return functional.scaled_dot_product_attention(*inputs, dropout, causal, **options)

    result = attend(query, key, value, bias)
    if bias is None or dropout or is_tracing() or not result.requires_grad:
        return result
    return _TwiceDifferentiable.apply(result, attend, query, key, value, bias)


class _TwiceDifferentiable(torch.autograd.Function):
    """Fused kernels have no second derivative, so a gradient penalty takes the math kernel's."""

    @staticmethod
    def forward(context: Any, result: Tensor, attend: Any, *inputs: Tensor) -> Tensor:
        context.attend = attend
        context.save_for_backward(*inputs)
        return result.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return gradient, *[None] * 5
        # Views, so that one tensor passed as key and as value gets each gradient once.
        inputs = [each.view_as(each) for each in context.saved_tensors]
        with sdpa_kernel(SDPBackend.MATH):
            result = context.attend(*(each.to(gradient.dtype) for each in inputs))
        needed = [each for each in inputs if each.requires_grad]
        found = iter(torch.autograd.grad(result, needed, gradient, create_graph=True))
        return None, None, *(next(found) if each.requires_grad else None for each in inputs)


def _with_rows_shifted(query: Tensor, bias: Tensor, key_length: int) -> tuple[Tensor, Tensor]:
    """Give the bias four dimensions and the query's dtype, and move each row's maximum to 0.

    A softmax ignores the shift. Without it, a row of large negative terms would become all -inf
    in float16, and would swamp the log-sum-exp from which fused kernels compute the gradient.
    """
    bias = bias[(None,) * (4 - bias.ndim)].expand(-1, -1, -1, key_length)
    top = bias.detach().amax(-1, keepdim=True)
    # Where the unshifted bias would absorb the scores, they must not count here either.
    eps = torch.finfo(torch.promote_types(query.dtype, bias.dtype)).eps
    query = torch.where(top * eps < -_ABSORBING_SPACING, 0.0, query)
    return query, (bias - top).to(query.dtype).contiguous()


def _fuses_grouped_heads(query: Tensor, key: Tensor, causal: bool, bias: Tensor | None) -> bool:
    """Tell whether a fused kernel is sure to take keys with fewer heads than the query.

    On CUDA, the flash kernel does, but only with no bias, and with a causal mask only if that is
    square. The memory-efficient kernel takes the rest, but with equal heads.
    cuDNN's takes a bias with grouped heads, but not on every card or at every dropout rate.
    """
    is_square = query.shape[2] == key.shape[2]
    return query.is_cpu or (has_flash(query) and bias is None and (is_square or not causal))


def has_flash(query: Tensor) -> bool:
    """Tell whether the query's card has a flash kernel for its dtype and width."""
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    is_recent = torch.cuda.get_device_capability(query.device) >= (8, 0)
    return is_half and is_recent and query.shape[3] <= _FLASH_WIDTH


def _repeated(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)
