"""The backend's calls to PyTorch's private API."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from polymp.interfaces.compiler import DeviceSettings
from polymp.interfaces.kernels import OptimizerUpdate
from polymp.support.frames import outwards


def adamw_(update: OptimizerUpdate, betas: tuple[float, float], eps: float) -> None:
    """Run the kernel of `AdamW(fused=True)`, whose public wrappers import the whole compiler."""
    weight: torch.Tensor = update.weights[0]
    scalar = functools.partial(torch.full, (), dtype=torch.float32, device=weight.device)
    divisor = None if update.gradient_factor == 1 else scalar(1 / update.gradient_factor)
    _fused_adamw_(update, scalar(update.step), betas, eps=eps, lr=update.lr, grad_scale=divisor)


def adamw_on_device_(
    update: OptimizerUpdate, settings: DeviceSettings, betas: tuple[float, float], eps: float
) -> None:
    """The same kernel takes its rate, its divisor and the decision to skip as tensors."""
    numbers = {"lr": settings.lr, "grad_scale": 1 / settings.gradient_factor}
    _fused_adamw_(update, settings.step, betas, eps=eps, found_inf=settings.skip, **numbers)


def _fused_adamw_(
    update: OptimizerUpdate, step: torch.Tensor, betas: tuple[float, float], **options: Any
) -> None:
    weights, moments = list(update.weights), map(list, zip(*update.moments, strict=True))
    torch._fused_adamw_(
        weights, list(update.gradients), *moments, [], [step] * len(weights),
        beta1=betas[0], beta2=betas[1], weight_decay=update.weight_decay,
        amsgrad=False, maximize=False, **options,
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


def gradient_hooks(tensor: torch.Tensor) -> tuple[object, ...]:
    """List a tensor's hooks, which have no public getter."""
    tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return tuple(hook for each in tables if each for hook in each.values()) if any(tables) else ()


def has_global_hooks() -> bool:
    """Tell whether `register_module_forward_hook` or its like has put a hook on all modules."""
    module = torch.nn.modules.module
    forward = module._global_forward_pre_hooks, module._global_forward_hooks
    return any((*forward, module._global_backward_pre_hooks, module._global_backward_hooks))


def function_modes() -> list[object]:
    """List the `TorchFunctionMode`s in force, the innermost last. There is no public way."""
    return list(torch.overrides._get_current_function_mode_stack())


def without_innermost_mode() -> AbstractContextManager[object]:
    context: AbstractContextManager[object] = torch.overrides._pop_mode_temporarily()
    return context


def backward_keeping_modes(
    outputs: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]
) -> None:
    """Run a backward pass. The public function would hide the modes from what it recomputes."""
    options = {"allow_unreachable": True, "accumulate_grad": True}
    torch.autograd.graph._engine_run_backward(
        tuple(outputs), tuple(gradients), False, False, (), **options
    )


def queue_for_end_of_backward(callback: Callable[[], None]) -> None:
    """Have the running backward pass call a function last, for which there is no public hook."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_any_backward_running() -> bool:
    """Tell whether this thread computes a backward pass, or another one is waiting for one."""
    entry = torch.autograd.graph._engine_run_backward.__code__
    return torch._C._current_graph_task_id() != -1 or any(
        frame.f_code is entry for top in sys._current_frames().values() for frame in outwards(top)
    )
