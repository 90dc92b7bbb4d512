"""The backend's calls to PyTorch's private API."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from polymp.interfaces.kernels import OptimizerUpdate


def adamw_(update: OptimizerUpdate, betas: tuple[float, float], eps: float) -> None:
    """Run the kernel of `AdamW(fused=True)`, whose public wrappers import the whole compiler."""
    weights: list[torch.Tensor] = list(update.weights)
    factor = update.gradient_factor
    like = {"dtype": torch.float32, "device": weights[0].device}
    counts = [torch.full((), update.step, **like)] * len(weights)
    torch._fused_adamw_(
        weights, list(update.gradients), *map(list, zip(*update.moments, strict=True)), [], counts,
        lr=update.lr, beta1=betas[0], beta2=betas[1], weight_decay=update.weight_decay, eps=eps,
        amsgrad=False, maximize=False,
        grad_scale=None if factor == 1 else torch.full((), 1 / factor, **like),
    )  # fmt: skip


def norms(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Compute each norm, in one kernel. The public `get_total_norm` adds them up in float32."""
    return torch._foreach_norm(list(tensors))


def scaled_mm(
    a: torch.Tensor, b: torch.Tensor, factor: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """Multiply FP8 matrices. The public `scaled_mm` has no CPU kernel, which the tests need."""
    scale = factor.reshape(())
    return torch._scaled_mm(a, b, scale, torch.ones_like(scale), out_dtype=dtype)
