"""The contract for making tensors, viewing their memory and changing them in place."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from polymp.interfaces.types import HALF_DTYPES, Array, Shape, Tensor
from polymp.interfaces.weights import ParameterSettings


class Tensors(ABC):
    """A backend's primitives for tensors and their memory.

    Dtypes and devices are strings, such as "bfloat16" and "cuda:0". A method whose name ends in an
    underscore works in place. Autograd must not record it, and it must accept a parameter.
    """

    @abstractmethod
    def is_tensor(self, value: object) -> bool:
        """Tell whether `value` is a tensor or a parameter of the framework."""

    @abstractmethod
    def dtype(self, tensor: Tensor) -> str:
        """Return the name of the tensor's dtype, as `polymp.interfaces.types.DTYPES` spells it."""

    @abstractmethod
    def device(self, tensor: Tensor) -> str:
        """Return "cpu", or a card's name such as "cuda:0"."""

    @abstractmethod
    def from_numpy(self, array: Array, device: str) -> Tensor:
        """Copy a C-contiguous array to `device`, keeping its dtype, which is never bfloat16."""

    @abstractmethod
    def to_numpy(self, tensor: Tensor) -> Array:
        """Copy a tensor to the host. It may be strided or need a gradient, but is not bfloat16."""

    @abstractmethod
    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """Convert a tensor to `dtype`, differentiably, or return it if it has that dtype.

        It rounds to nearest even, and overflows to infinity. An integer passes no gradient back.
        """

    @abstractmethod
    def view(self, tensor: Tensor, start: int, shape: Shape) -> Tensor:
        """View a contiguous tensor's elements from `start` on as `shape`, detached from autograd.

        The two must share their memory, since gradient buckets and ZeRO write through views.
        """

    @abstractmethod
    def is_contiguous(self, tensor: Tensor) -> bool:
        """Tell whether the elements lie in row-major order, with no gaps."""

    @abstractmethod
    def copy_(self, target: Tensor, source: Tensor) -> None:
        """Overwrite `target` with a tensor of the same shape and any dtype.

        A pending backward pass that has saved `target` must not raise because of the write.
        """

    @abstractmethod
    def parameter(self, tensor: Tensor) -> Tensor:
        """Return a trainable parameter with the tensor's value. It may take over its memory."""

    @abstractmethod
    def set_storage_(self, target: Tensor, source: Tensor) -> None:
        """Give `target` the memory, shape and dtype of `source`, as `target.data = source` does."""

    def maker(self, tensor: Tensor) -> str:
        """Tell whose layer a parameter is of: "polymp", "framework", or "unknown".

        It is needed only where the framework's layers have another layout than PyTorch's.
        """
        return "unknown"

    def keep_settings(self, parameter: Tensor, settings: ParameterSettings) -> bool:
        """Put settings on a parameter for the framework's optimizers. False if it has none."""
        return False

    # Composed from the methods above. A native kernel saves each of them a temporary tensor.

    def full(self, shape: Shape, value: float, dtype: str, device: str) -> Tensor:
        """Return a new tensor in which every element is `value`."""
        array = np.full(tuple(shape), value, "float32" if dtype in HALF_DTYPES else dtype)
        return self.cast(self.from_numpy(array, device), dtype)

    def clone(self, tensor: Tensor) -> Tensor:
        """Return a contiguous copy that is detached from autograd."""
        copy = self._zeros_like(tensor)
        self.copy_(copy, tensor)
        return copy

    def zero_(self, target: Tensor) -> None:
        """Set every element to zero, also an infinite one or a NaN."""
        self.copy_(target, self._zeros_like(target))

    def add_(self, target: Tensor, source: Tensor) -> None:
        """Add a tensor of the same shape, after casting it to the dtype of `target`."""
        term = self.cast(source, self.dtype(target))
        self.copy_(target, self._widened(target) + self._widened(term))

    def scale_(self, target: Tensor, factor: float) -> None:
        """Multiply a floating tensor by a number."""
        self.copy_(target, self._widened(target) * factor)

    def is_on(self, tensor: Tensor, device: str) -> bool:
        """Tell whether the tensor can meet those that this rank makes on `device`."""
        return self.device(tensor) == device

    def is_dense(self, tensor: Tensor) -> bool:
        """Tell whether the tensor stores every element, as a sparse or a nested one does not."""
        return True

    def is_allocated(self, tensor: Tensor) -> bool:
        """Tell whether a buffer has values. One that is only a placeholder is left alone."""
        return True

    # Optional access to memory, each part of which turns an optimisation on.

    def form(self, tensor: Tensor) -> tuple[Shape, object, object, bool]:
        """Return the shape, dtype, device and contiguity, in any types that can be compared."""
        return (
            tuple(tensor.shape),
            self.dtype(tensor),
            self.device(tensor),
            self.is_contiguous(tensor),
        )

    def host_view(self, tensor: Tensor) -> Array | None:
        """Return a contiguous CPU tensor's own memory as a flat array, or None if there is no way.

        It first waits for queued operators that write the tensor. bfloat16 comes as uint16. With
        this and `over_host`, the ranks of one machine talk through shared memory.
        """
        return None

    def over_host(self, array: Array) -> Tensor:
        """Return a CPU tensor that uses a flat array's memory, and keeps the array alive.

        It is called only if `host_view` returns arrays, so override the two together.
        """
        raise NotImplementedError

    def same_memory(self, first: Tensor, second: Tensor) -> bool:
        """Tell whether two tensors start at one address. False is always safe, but costs copies."""
        return False

    def viewer_like(self, view: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that views another tensor with the shape and strides of `view`.

        It is called only if `same_memory` and `Autograd.saving_with` are both overridden.
        """
        raise NotImplementedError

    def for_users(self, view: Tensor) -> Tensor:
        """Return a result of `view` in a form that the user's own framework calls can read.

        That is the view itself, or a copy if the framework's functions misread such views.
        """
        return view

    def with_strides_of(self, values: Tensor, parameter: Tensor) -> Tensor:
        """Return a contiguous gradient, or a copy in the order of the parameter's own memory.

        The copy is needed if the framework's optimizers pair the two up by address.
        """
        return values

    def _zeros_like(self, tensor: Tensor) -> Tensor:
        return self.full(tensor.shape, 0, self.dtype(tensor), self.device(tensor))

    def _widened(self, tensor: Tensor) -> Tensor:
        """Cast half precision to float32, since a CPU may have no arithmetic for it."""
        return self.cast(tensor, "float32") if self.dtype(tensor) in HALF_DTYPES else tensor
