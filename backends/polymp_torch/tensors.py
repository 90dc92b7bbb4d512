"""PyTorch's tensors and autograd."""

from __future__ import annotations

from collections.abc import Callable

import torch

from polymp.base.torch_like import TorchLikeAutograd, TorchLikeTensors


class TorchTensors(TorchLikeTensors):
    def clone(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone(memory_format=torch.contiguous_format)


class TorchAutograd(TorchLikeAutograd):
    def on_grad(self, parameter: torch.Tensor, callback: Callable[[], None]) -> None:
        parameter.register_post_accumulate_grad_hook(lambda _: callback())
