"""PyTorch's tensors and autograd."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from polymp.base.torch_like import TorchLikeAutograd, TorchLikeTensors
from polymp.interfaces.types import Array, Shape


class TorchTensors(TorchLikeTensors):
    def from_numpy(self, array: Array, device: str) -> torch.Tensor:
        return super().from_numpy(array, "cpu").to(device, non_blocking=device != "cpu")

    def clone(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def view(self, tensor: torch.Tensor, start: int, shape: Shape) -> torch.Tensor:
        flat = tensor.detach().as_strided([math.prod(shape)], [1], tensor.storage_offset() + start)
        return flat if len(shape) == 1 else flat.view(tuple(shape))


class TorchAutograd(TorchLikeAutograd):
    def grad(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if tensor.grad is not None and tensor.grad.is_sparse:
            tensor.grad = tensor.grad.to_dense()
        return tensor.grad

    def on_grad(self, parameter: torch.Tensor, callback: Callable[[], None]) -> None:
        parameter.register_post_accumulate_grad_hook(lambda _: callback())

    def recompute(self, function: Callable[[], Any]) -> Any:
        return checkpoint(function, use_reentrant=False, preserve_rng_state=False)

    def saving_with(self, pack: Callable[[Any], Any]) -> AbstractContextManager[object]:
        return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())
