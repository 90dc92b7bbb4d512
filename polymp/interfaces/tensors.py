"""Primitives for memory: making tensors, viewing them and changing them in place."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from polymp.interfaces.types import Array, Shape, Tensor


class Tensors(ABC):
    """Dtypes and devices are strings, such as "bfloat16" and "cuda:0".

    A method whose name ends in an underscore works in place, unseen by autograd.
    """

    @abstractmethod
    def is_tensor(self, value: object) -> bool: ...

    @abstractmethod
    def dtype(self, tensor: Tensor) -> str: ...

    @abstractmethod
    def device(self, tensor: Tensor) -> str: ...

    @abstractmethod
    def from_numpy(self, array: Array, device: str) -> Tensor:
        """A copy of a C-contiguous array of one of NumPy's own dtypes."""

    @abstractmethod
    def to_numpy(self, tensor: Tensor) -> Array:
        """A copy of a tensor that is not bfloat16."""

    def host_view(self, tensor: Tensor) -> Array | None:
        """A contiguous CPU tensor's own memory as a flat array, once nothing is writing it.

        bfloat16 comes as uint16. None if it cannot be had; ranks then do without shared memory.
        """
        return None

    def over_host(self, array: Array) -> Tensor:
        """A CPU tensor in a flat array's memory, which it keeps alive. It goes with `host_view`."""
        raise NotImplementedError

    @abstractmethod
    def full(self, shape: Shape, value: float, dtype: str, device: str) -> Tensor: ...

    @abstractmethod
    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """Differentiable; rounds to nearest even, and overflows to infinity."""

    @abstractmethod
    def clone(self, tensor: Tensor) -> Tensor:
        """A contiguous copy with no history."""

    @abstractmethod
    def view(self, tensor: Tensor, start: int, shape: Shape) -> Tensor:
        """Part of a contiguous tensor's memory, from element `start` on, with no history."""

    def for_users(self, view: Tensor) -> Tensor:
        """The view itself, or a copy if the framework's own functions would misread a view."""
        return view

    @abstractmethod
    def is_contiguous(self, tensor: Tensor) -> bool: ...

    @abstractmethod
    def same_memory(self, first: Tensor, second: Tensor) -> bool:
        """Whether both start at one address; False if the framework cannot tell."""

    def viewer_like(self, view: Tensor) -> Callable[[Tensor], Tensor]:
        """A function that views other memory with this view's shape and strides."""
        raise NotImplementedError

    @abstractmethod
    def copy_(self, target: Tensor, source: Tensor) -> None:
        """Copy from a tensor of the same shape and any dtype; a pending backward survives it."""

    @abstractmethod
    def zero_(self, target: Tensor) -> None: ...

    @abstractmethod
    def add_(self, target: Tensor, source: Tensor) -> None: ...

    @abstractmethod
    def scale_(self, target: Tensor, factor: float) -> None: ...

    @abstractmethod
    def parameter(self, tensor: Tensor) -> Tensor:
        """A trainable parameter with the tensor's value."""

    @abstractmethod
    def set_storage_(self, target: Tensor, source: Tensor) -> None:
        """Make `target` use the memory, shape and dtype of `source`, and keep its identity."""
