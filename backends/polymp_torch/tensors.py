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

    def form(self, tensor: torch.Tensor) -> tuple[Shape, object, object, bool]:
        if torch.nn.parameter.is_lazy(tensor):
            return (), None, None, True
        return tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous()

    def clone(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self.is_dense(tensor):
            return tensor.detach().clone()
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def copy_(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """The source may be a sparse embedding's gradient."""
        super().copy_(target, source.to_dense() if source.is_sparse else source)

    def set_storage_(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if target.requires_grad and target.shape != source.shape:
            # A graph that is still alive, as under `weight_norm`, keeps the node that accumulates
            # the gradient, and that expects the old shape. Only another dtype renews it.
            other = torch.float32 if target.dtype == torch.float64 else torch.float64
            target.data = target.new_empty(0, dtype=other)
        target.data = source

    def with_strides_of(self, values: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        """A fused optimizer would move the wrong elements of a channels_last weight."""
        return values if parameter.is_contiguous() else torch.empty_like(parameter).copy_(values)

    def view(self, tensor: torch.Tensor, start: int, shape: Shape) -> torch.Tensor:
        flat = tensor.detach().as_strided([math.prod(shape)], [1], tensor.storage_offset() + start)
        return flat if len(shape) == 1 else flat.view(tuple(shape))
