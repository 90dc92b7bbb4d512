"""PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from polymp.base.autograd import TorchLikeAutograd
from polymp.support.frames import CallWhenDropped, is_called_from
from polymp_torch import private

# The methods through which autograd calls a custom function's `backward`, in any version.
_BACKWARD_ENTRIES = [
    method
    for name, method in vars(torch.autograd.function.BackwardCFunction).items()
    if name in ("apply", "apply_boxed")
]


class TorchAutograd(TorchLikeAutograd):
    def grad(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if tensor.grad is not None and tensor.grad.is_sparse:
            tensor.grad = tensor.grad.to_dense()
        return tensor.grad

    def backward(self, outputs: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]) -> None:
        # A card's own backward thread would recompute layers without the step's context variables.
        with torch.autograd.set_multithreading_enabled(False):
            if private.function_modes():
                private.backward_keeping_modes(outputs, gradients)
            else:
                super().backward(outputs, gradients)

    def on_grad(self, parameter: torch.Tensor, callback: Callable[[], None]) -> None:
        parameter.register_post_accumulate_grad_hook(lambda _: callback())

    def recompute(self, function: Callable[[], Any]) -> Any:
        return checkpoint(function, use_reentrant=False, preserve_rng_state=False)

    def inference(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = torch.inference_mode()
        return context

    def saving_with(self, pack: Callable[[Any], Any]) -> AbstractContextManager[object]:
        return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())

    def is_in_nested_backward(self) -> bool:
        return is_called_from(*_BACKWARD_ENTRIES)

    def on_backward_end(self, callback: Callable[[], None]) -> Callable[[], bool]:
        # On a card, hooks run in a thread without Python frames. A pass that fails drops its queue,
        # but that thread may do so only after the caller has caught the error.
        private.queue_for_end_of_backward(CallWhenDropped(callback))
        return private.is_any_backward_running

    def may_have_hooks(self, parameter: torch.Tensor) -> bool:
        return bool(private.gradient_hooks(parameter))
