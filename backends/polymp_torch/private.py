"""The backend's calls to PyTorch's private API."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def adamw_(
    weight: torch.Tensor,
    gradient: torch.Tensor,
    moments: Sequence[torch.Tensor],
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """The kernel of `AdamW(fused=True)`, whose public wrappers import the whole compiler."""
    mean, square = moments
    count = torch.full((), step, dtype=torch.float32, device=weight.device)
    torch._fused_adamw_(
        [weight], [gradient], [mean], [square], [], [count],
        lr=lr, beta1=betas[0], beta2=betas[1], weight_decay=weight_decay, eps=eps,
        amsgrad=False, maximize=False,
    )  # fmt: skip


def scaled_mm(
    a: torch.Tensor, b: torch.Tensor, factor: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """The public `scaled_mm` has no CPU kernel, so only this one can be tested without a card."""
    scale = factor.reshape(())
    return torch._scaled_mm(a, b, scale, torch.ones_like(scale), out_dtype=dtype)
