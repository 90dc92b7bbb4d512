"""PyTorch's fused kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from polymp.base.kernels import TorchLikeKernels
from polymp.interfaces.kernels import OptimizerUpdate
from polymp_torch import private, products
from polymp_torch.attention import attention
from polymp_torch.dropout import DROPOUT_FUNCTIONS
from polymp_torch.private_attention import packed_attention
from polymp_torch.replacements import REPLACEMENTS
from polymp_torch.tracing import is_tracing


class TorchKernels(TorchLikeKernels):
    replacements = REPLACEMENTS
    intercepting_products = staticmethod(products.intercepting)
    intercept_in_backward = staticmethod(products.intercept_in_backward)

    def dropout_functions(self) -> Sequence[tuple[object, str, Callable[..., Any]]]:
        return DROPOUT_FUNCTIONS

    def dropout(self, x: torch.Tensor, p: float) -> torch.Tensor:
        return torch.dropout(x, p, True)  # under a mode, `functional`'s would call its stand-in

    def is_autocasting(self, device: str) -> bool:
        return torch.is_autocast_enabled(device.partition(":")[0])

    def matmul(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        if x.is_cuda and not (x.is_floating_point() or x.is_complex()):  # CUDA has no such kernel
            return torch.matmul(x.cpu(), y.cpu()).to(x.device)
        return torch.matmul(x, y)

    def fused_attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        causal: bool,
        scale: float,
        bias: torch.Tensor | None = None,
        dropout: float = 0.0,
    ) -> torch.Tensor | None:
        return attention(query, key, value, causal, scale, bias, dropout)

    fused_packed_attention = staticmethod(packed_attention)

    def fused_rms_norm(
        self, x: torch.Tensor, dims: int, weight: torch.Tensor | None, eps: float
    ) -> torch.Tensor | None:
        if weight is not None and weight.dtype != x.dtype:
            return None
        return functional.rms_norm(x, x.shape[-dims:], weight, eps)

    def rotate(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled() or is_tracing() or x.dtype != cos.dtype:
            return super().rotate(x, cos, sin)
        result = torch.empty_like(x)
        (a, b), (first, second) = x.chunk(2, -1), result.chunk(2, -1)
        torch.mul(a, cos, out=first).addcmul_(b, sin, value=-1)
        torch.mul(b, cos, out=second).addcmul_(a, sin)
        return result

    def sum_of_squares(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.stack(private.norms(tensors)).double().square().sum(0, keepdim=True)

    def fused_adamw_(self, update: OptimizerUpdate, betas: tuple[float, float], eps: float) -> bool:
        private.adamw_(update, betas, eps)
        return True
