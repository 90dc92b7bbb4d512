"""Primitives for gradients."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager

from polymp.interfaces.types import Tensor


class Autograd(ABC):
    @abstractmethod
    def no_grad(self) -> AbstractContextManager[object]: ...

    @abstractmethod
    def requires_grad(self, tensor: Tensor) -> bool: ...

    @abstractmethod
    def set_requires_grad(self, tensor: Tensor, required: bool) -> None: ...

    @abstractmethod
    def detach(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def grad(self, tensor: Tensor) -> Tensor | None: ...

    @abstractmethod
    def set_grad(self, parameter: Tensor, gradient: Tensor | None) -> None:
        """Later gradients accumulate into `gradient`'s memory; optimizers pass over None."""

    @abstractmethod
    def on_grad(self, parameter: Tensor, callback: Callable[[], None]) -> None:
        """Call back once per backward pass, after the parameter's gradient has accumulated."""

    @abstractmethod
    def custom_gradient(
        self,
        tensor: Tensor,
        forward: Callable[[Tensor], Tensor],
        backward: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """`forward(tensor)`, whose gradient is `backward(gradient)`. Either may be the identity."""
