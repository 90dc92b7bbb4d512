"""PyTorch's tensors."""

from __future__ import annotations

import math

import torch

from polymp.base.tensors import TorchLikeTensors
from polymp.interfaces.types import Array, Shape


class TorchTensors(TorchLikeTensors):
    def from_numpy(self, array: Array, device: str) -> torch.Tensor:
        return super().from_numpy(array, "cpu").to(device, non_blocking=device != "cpu")

    def is_dense(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and not tensor.is_nested

    def clone(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def view(self, tensor: torch.Tensor, start: int, shape: Shape) -> torch.Tensor:
        flat = tensor.detach().as_strided([math.prod(shape)], [1], tensor.storage_offset() + start)
        return flat if len(shape) == 1 else flat.view(tuple(shape))
