"""PyTorch's own functions, in the place of those that `polymp.ops` composes to mean the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from polymp.distributed.mesh import current_mesh
from polymp.numerics.policy import active_policy
from polymp.ops.recurrent import Network
from polymp_torch.tracing import is_tracing


def _for_tensors(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """Decline a number among the first `count` arguments, where PyTorch takes only tensors."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if all(map(torch.is_tensor, args[:count])) else None

    return call


def _clamp(x: torch.Tensor, min: Any = None, max: Any = None) -> torch.Tensor | None:
    kinds = {torch.is_tensor(bound) for bound in (min, max) if bound is not None}
    return torch.clamp(x, min, max) if len(kinds) == 1 else None


def _masked_fill(x: torch.Tensor, mask: torch.Tensor, value: Any) -> torch.Tensor | None:
    # Autocast may have made x half precision. The composed form rounds a huge value to infinity.
    fits = x.element_size() > 2 and not torch.is_tensor(value)
    return x.masked_fill(mask, value) if fits and mask.dtype == torch.bool else None


def _pad(x: torch.Tensor, pad: Sequence[int], mode: str, value: float) -> torch.Tensor | None:
    if mode == "constant":
        return functional.pad(x, pad, mode, value)
    has_kernel = x.is_floating_point() and x.ndim - len(pad) // 2 in (1, 2) and len(pad) <= 6
    return functional.pad(x, pad, mode) if has_kernel else None


def _conv_transpose(x: torch.Tensor, *arguments: Any) -> torch.Tensor:
    return (torch.conv_transpose2d if x.ndim == 4 else torch.conv_transpose3d)(x, *arguments)


def _interpolate(
    x: torch.Tensor,
    sizes: Sequence[int],
    factors: Sequence[float] | None,
    mode: str,
    align_corners: bool,
    antialias: bool,
) -> torch.Tensor | None:
    if not x.is_floating_point():
        return None
    size, corners = None if factors else sizes, align_corners or None
    return functional.interpolate(x, size, factors, mode, corners, antialias=antialias)


def _recur(
    x: torch.Tensor, state: list[torch.Tensor], weights: Sequence[torch.Tensor], network: Network
) -> Sequence[torch.Tensor] | None:
    policy = active_policy()
    if network.lengths is not None:
        return None
    # Only cuDNN follows autocast for every kind, and a trace cannot see into the fused kernels.
    if is_tracing() or (policy and policy.is_half and (policy.emulated or not x.is_cuda)):
        return None
    if network.dropout and current_mesh().random.keyed:
        return None
    trains = torch.is_grad_enabled() or network.dropout > 0
    first = state if network.kind == "lstm" else state[0]
    settings = network.has_biases, network.num_layers, network.dropout, trains
    run = getattr(torch, network.kind)
    return run(x, first, list(weights), *settings, network.bidirectional, False)


def _ctc(log_probs: torch.Tensor, *rest: Any) -> torch.Tensor | None:
    if is_tracing():  # the kernel reads the lengths on the host
        return None
    return functional.ctc_loss(log_probs, *rest, reduction="none", zero_infinity=True)


def _taken_from(module: Any, names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(module, name) for name in names.split()}


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    **_taken_from(torch, "add sub mul div neg sign reciprocal argmax topk cumsum cumprod conv3d"),
    **_taken_from(torch, "flip index_select scatter scatter_add scatter_reduce group_norm"),
    **_taken_from(functional, "leaky_relu elu hardtanh hardsigmoid hardswish softplus logsigmoid"),
    **_taken_from(functional, "mish grid_sample"),
    **{
        name: _for_tensors(function, 1)
        for name, function in _taken_from(torch, "eq ne lt le gt ge pow fmod remainder").items()
    },
    **{
        name: _for_tensors(function, 2)
        for name, function in _taken_from(torch, "minimum maximum atan2").items()
    },
    "argsort": lambda x, dim: torch.argsort(x, dim=dim, stable=True),
    "clamp": _clamp,
    "common_bits": torch.bitwise_and,
    "conv_transpose": _conv_transpose,
    "ctc": _ctc,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "interpolate": _interpolate,
    "masked_fill": _masked_fill,
    "pad": _pad,
    "rand": lambda shape, device: torch.rand(shape, dtype=torch.float32, device=device),
    "randn": lambda shape, device: torch.randn(shape, dtype=torch.float32, device=device),
    "read_only_split": torch.split,
    "recur": _recur,
}
