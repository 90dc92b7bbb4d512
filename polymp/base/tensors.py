"""Tensor primitives for a framework whose API follows PyTorch's.

The class takes the framework's top-level module, and calls its native function for every method,
the composed ones included. A backend overrides the methods where its framework differs.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from polymp.interfaces.tensors import Tensors
from polymp.interfaces.types import DTYPES, Array, Shape
from polymp.native.arrays import array_at


class TorchLikeTensors(Tensors):
    """`Tensors` through the functions and tensor methods that PyTorch has."""

    def __init__(self, framework: Any) -> None:
        self.framework = framework
        self.dtypes = {
            name: getattr(framework, name) for name in DTYPES if hasattr(framework, name)
        }
        self._dtype_names = {dtype: name for name, dtype in self.dtypes.items()}

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, self.framework.Tensor)

    def dtype(self, tensor: Any) -> str:
        return self._dtype_names.get(tensor.dtype) or str(tensor.dtype).rpartition(".")[2]

    def device(self, tensor: Any) -> str:
        return "cpu" if tensor.device.type == "cpu" else str(tensor.device)

    def from_numpy(self, array: Array, device: str) -> Any:
        return self.framework.tensor(array, dtype=self.dtypes[array.dtype.name], device=device)

    def to_numpy(self, tensor: Any) -> Any:
        return tensor.detach().cpu().numpy().copy()

    def host_view(self, tensor: Any) -> Array | None:
        if self.device(tensor) != "cpu":
            return None
        dtype = np.dtype(self.dtype(tensor).replace("bfloat16", "uint16"))
        if not (size := math.prod(tensor.shape) * dtype.itemsize):
            return np.empty(0, dtype)
        return array_at(tensor.data_ptr(), (size,), "|u1", tensor).view(dtype)

    def over_host(self, array: Array) -> Any:
        return self.framework.from_numpy(array)

    def full(self, shape: Shape, value: float, dtype: str, device: str) -> Any:
        return self.framework.full(tuple(shape), value, dtype=self.dtypes[dtype], device=device)

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor if self.dtype(tensor) == dtype else tensor.to(self.dtypes[dtype])

    def clone(self, tensor: Any) -> Any:
        return tensor.detach().clone().contiguous()

    def view(self, tensor: Any, start: int, shape: Shape) -> Any:
        return tensor.detach().view(-1)[start : start + math.prod(shape)].view(tuple(shape))

    def is_contiguous(self, tensor: Any) -> bool:
        return bool(tensor.is_contiguous())

    def same_memory(self, first: Any, second: Any) -> bool:
        return bool(first.data_ptr() == second.data_ptr())

    def viewer_like(self, view: Any) -> Callable[[Any], Any]:
        shape, strides = tuple(view.shape), tuple(view.stride())
        return lambda other: self.framework.as_strided(other, shape, strides)

    def copy_(self, target: Any, source: Any) -> None:
        target.data.copy_(source.detach())

    def zero_(self, target: Any) -> None:
        target.data.zero_()

    def add_(self, target: Any, source: Any) -> None:
        target.data.add_(self.cast(source, self.dtype(target)))

    def scale_(self, target: Any, factor: float) -> None:
        target.data.mul_(factor)

    def parameter(self, tensor: Any) -> Any:
        return self.framework.nn.Parameter(tensor)

    def set_storage_(self, target: Any, source: Any) -> None:
        target.data = source
