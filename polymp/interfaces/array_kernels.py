"""The operators that a backend must supply, and the array operators that are composed from them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, TypeAlias

import numpy as np

from polymp.interfaces.autograd import Autograd
from polymp.interfaces.tensors import Tensors
from polymp.interfaces.types import Shape, Tensor

Elementwise: TypeAlias = Literal[
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf", "exp",
    "expm1", "floor", "isfinite", "isinf", "isnan", "log", "log10", "log1p", "log2", "relu",
    "round", "rsqrt", "sigmoid", "sign", "silu", "sin", "sinh", "sqrt", "square", "tan", "tanh",
    "trunc",
]  # fmt: skip
Reduction: TypeAlias = Literal["sum", "mean", "amax", "amin"]


class ArrayKernels(ABC):
    """The first part of `Kernels`, which holds all of its abstract methods.

    Each method means what PyTorch's function of that name means, and is differentiable.
    `polymp.ops` has checked the arguments, made the dimensions non-negative and cast the operands.
    """

    tensors: Tensors
    autograd: Autograd
    """The backend's other primitives, which `Backend.__init__` fills in for composed methods."""

    @abstractmethod
    def autocast(self, device: str, dtype: str | None) -> AbstractContextManager[object]:
        """Return a context in which the framework runs its own products on `device` in `dtype`.

        A `dtype` of None turns an enclosing autocast off. A framework without autocast returns an
        empty context.
        """

    def intercepting_products(self, enabled: bool) -> AbstractContextManager[object]:
        """Return a context in which the functions that autocast would see follow `active_policy`.

        Emulation rounds a model's functional products through it, where the framework allows that.
        """
        return nullcontext()

    def intercept_in_backward(  # noqa: B027 - optional
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], policy: Any
    ) -> None:
        """Round by `policy` whatever the backward pass from `outputs` to `inputs` recomputes."""

    @abstractmethod
    def elementwise(self, name: Elementwise, x: Tensor) -> Tensor:
        """Apply the function called `name` to each element."""

    @abstractmethod
    def reduce(self, name: Reduction, x: Tensor, dims: Sequence[int], keepdim: bool) -> Tensor:
        """Reduce over all of `dims`, which stay with size 1 if `keepdim` is true."""

    @abstractmethod
    def where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Take `x` where `condition` holds, else `y`. They have one dtype; all three broadcast."""

    @abstractmethod
    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        """Reshape `x`, without a copy if it is contiguous. One size may be -1."""

    @abstractmethod
    def permute(self, x: Tensor, dims: Sequence[int]) -> Tensor:
        """Put the dimensions of `x` in the order `dims`."""

    @abstractmethod
    def concat(self, tensors: Sequence[Tensor], dim: int) -> Tensor:
        """Join tensors along `dim`, into new memory."""

    @abstractmethod
    def gather(self, x: Tensor, dim: int, index: Tensor) -> Tensor:
        """Pick elements along `dim`. `index` is int64, and has the shape of the result."""

    @abstractmethod
    def matmul(self, x: Tensor, y: Tensor) -> Tensor:
        """Return `x @ y`. Leading dimensions broadcast, and either operand may be a vector."""

    @abstractmethod
    def dropout(self, x: Tensor, p: float) -> Tensor:
        """Zero each element with probability `0 < p < 1`, and divide the others by `1 - p`.

        Each call draws a new mask from the generator that `Runtime.seed` seeds.
        """

    def round_to(self, x: Tensor, dtype: str) -> Tensor:
        """Round `x`, and its gradient too, to a half-precision `dtype`, and return it as float32.

        Emulated half precision is built on this.
        """
        return self.tensors.cast(self.tensors.cast(x, dtype), "float32")

    def arange(self, count: int, device: str) -> Tensor:
        """Return the int64 tensor 0, 1, ..., `count - 1`."""
        return self.tensors.from_numpy(np.arange(count, dtype=np.int64), device)

    def expand(self, x: Tensor, shape: Shape) -> Tensor:
        """Broadcast `x` to `shape`, in which -1 keeps a size."""
        sizes = [1 if size == -1 else size for size in shape]
        return self.where(self.tensors.full(sizes, True, "bool", self.tensors.device(x)), x, x)

    def narrow(self, x: Tensor, dim: int, start: int, length: int) -> Tensor:
        """Return `length` entries of dimension `dim`, from `start` on."""
        return x[(*[slice(None)] * dim, slice(start, start + length))]

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        """Limit `x` to the range from `low` to `high`. A native kernel may lose a NaN."""
        x = self.where(x < low, self._scalar_like(x, low), x)
        return self.where(x > high, self._scalar_like(x, high), x)

    def argmax(self, x: Tensor, dim: int) -> Tensor:
        """Return the int64 index of the first largest value along `dim`, which is dropped."""
        x, size = self.autograd.detach(x), x.shape[dim]
        is_largest = (x == self.reduce("amax", x, [dim], True)) | (x != x)  # a NaN wins
        positions = self._along(self.arange(size, self.tensors.device(x)), dim, x.ndim)
        candidates = self.where(is_largest, positions, self._scalar_like(positions, size))
        return self.reduce("amin", candidates, [dim], False)

    def _scalar_like(self, x: Tensor, value: float) -> Tensor:
        return self.tensors.full([1] * x.ndim, value, self.tensors.dtype(x), self.tensors.device(x))

    def _along(self, vector: Tensor, dim: int, ndim: int) -> Tensor:
        """Shape a vector so that it broadcasts along `dim` of a tensor with `ndim` dimensions."""
        return self.reshape(vector, [vector.shape[0] if n == dim else 1 for n in range(ndim)])

    def _border(self, x: Tensor, dim: int, width: int, fill: float) -> Tensor:
        """Return a constant block that extends `x` by `width` along `dim`."""
        shape = [width if n == dim else size for n, size in enumerate(x.shape)]
        return self.tensors.full(shape, fill, self.tensors.dtype(x), self.tensors.device(x))
