"""PyTorch's fused kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.nn import functional

from polymp.base.torch_like import TorchLikeKernels
from polymp_torch import private


class TorchKernels(TorchLikeKernels):
    def fused_attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        causal: bool,
        scale: float,
    ) -> torch.Tensor:
        grouped = query.shape[1] != key.shape[1]
        return functional.scaled_dot_product_attention(
            query, key, value, is_causal=causal, scale=scale, enable_gqa=grouped
        )

    def fused_adamw_(
        self,
        weight: torch.Tensor,
        gradient: torch.Tensor,
        moments: Sequence[torch.Tensor],
        step: int,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
    ) -> bool:
        private.adamw_(weight, gradient, moments, step, lr, betas, eps, weight_decay)
        return True
