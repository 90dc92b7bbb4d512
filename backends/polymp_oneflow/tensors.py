"""OneFlow's tensors."""

from __future__ import annotations

import math
from typing import Any

import oneflow as flow

from polymp.base.tensors import TorchLikeTensors
from polymp.errors import SetupError
from polymp.interfaces.types import HALF_DTYPES, Array, Shape
from polymp_oneflow import private


def destination(device: str) -> dict[str, Any]:
    """Return the arguments that place a new tensor: on all ranks while their graph is traced."""
    mode = flow.utils.global_view.current_global_mode()
    return {"placement": mode.placement, "sbp": mode.sbp} if mode.is_enabled else {"device": device}


def detached(tensor: flow.Tensor) -> flow.Tensor:
    """Detach a tensor. A view is copied, since `detach()` and `.data` lose its storage offset."""
    if tensor.is_lazy or tensor.is_global or not tensor.storage_offset():
        return tensor.detach()
    with flow.no_grad():
        return tensor.clone()


class OneFlowTensors(TorchLikeTensors):
    def device(self, tensor: flow.Tensor) -> str:
        return tensor.placement.type if tensor.is_global else super().device(tensor)

    def is_on(self, tensor: flow.Tensor, device: str) -> bool:
        """Each rank has a CPU device of its own, but `flow.empty` always uses the first rank's."""
        if tensor.is_global:
            return super().is_on(tensor, device)
        return bool(tensor.device == flow.device(device))

    def from_numpy(self, array: Array, device: str) -> flow.Tensor:
        if array.dtype.name not in self.dtypes:
            raise SetupError(f"OneFlow has no {array.dtype.name} tensors; use int32.")
        if not array.size:  # as a constant in a graph of several ranks, it would crash the process
            return self.full(array.shape, 0, array.dtype.name, device)
        return flow.tensor(array, dtype=self.dtypes[array.dtype.name], **destination(device))

    def full(self, shape: Shape, value: float, dtype: str, device: str) -> flow.Tensor:
        filled = self.dtypes["float32" if dtype in HALF_DTYPES else dtype]
        tensor = flow.full(tuple(shape) or (1,), value, dtype=filled, **destination(device))
        return self.cast(tensor if len(shape) else tensor.reshape(()), dtype)

    def cast(self, tensor: flow.Tensor, dtype: str) -> flow.Tensor:
        source = self.dtype(tensor)
        if source != dtype and "bfloat16" in (source, dtype):  # it only casts to and from float32
            tensor = super().cast(tensor, "float32")
        return super().cast(tensor, dtype)

    def to_numpy(self, tensor: flow.Tensor) -> Array:
        return super().to_numpy(detached(tensor))

    def host_view(self, tensor: flow.Tensor) -> Array | None:
        if self.device(tensor) != "cpu" or self.dtype(tensor) == "bfloat16":
            return None
        private.synchronize()
        return self.view(tensor, 0, [math.prod(tensor.shape)]).numpy()

    def clone(self, tensor: flow.Tensor) -> flow.Tensor:
        return detached(tensor).contiguous().clone()

    @flow.no_grad()
    def view(self, tensor: flow.Tensor, start: int, shape: Shape) -> flow.Tensor:
        whole = tensor if tensor.storage_offset() else tensor.detach()
        return whole.view(-1).narrow(0, start, math.prod(shape)).view(tuple(shape))

    def for_users(self, view: flow.Tensor) -> flow.Tensor:
        return detached(view)

    def same_memory(self, first: flow.Tensor, second: flow.Tensor) -> bool:
        return False

    @flow.no_grad()
    def copy_(self, target: flow.Tensor, source: flow.Tensor) -> None:
        values = self.cast(source, self.dtype(target)).contiguous()
        if target.is_contiguous():
            private.assign(target, values)
        else:
            target.copy_(values)

    @flow.no_grad()
    def zero_(self, target: flow.Tensor) -> None:
        target.zero_()

    @flow.no_grad()
    def add_(self, target: flow.Tensor, source: flow.Tensor) -> None:
        target.add_(self.cast(source, self.dtype(target)))

    @flow.no_grad()
    def scale_(self, target: flow.Tensor, factor: float) -> None:
        if self.dtype(target) in HALF_DTYPES:
            self.copy_(target, target.float() * factor)
        else:
            target.mul_(factor)
