"""PyTorch's tensors and autograd."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from polymp.base.torch_like import TorchLikeAutograd, TorchLikeTensors


class TorchTensors(TorchLikeTensors):
    def clone(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone(memory_format=torch.contiguous_format)


class TorchAutograd(TorchLikeAutograd):
    def on_grad(self, parameter: torch.Tensor, callback: Callable[[], None]) -> None:
        parameter.register_post_accumulate_grad_hook(lambda _: callback())

    def recompute(self, function: Callable[[], Any]) -> Any:
        return checkpoint(function, use_reentrant=False, preserve_rng_state=False)

    def saving_with(self, pack: Callable[[Any], Any]) -> AbstractContextManager[object]:
        return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())
