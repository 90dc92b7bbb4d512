"""Primitives for gradients."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from polymp.interfaces.types import Tensor


class Autograd(ABC):
    @abstractmethod
    def no_grad(self) -> AbstractContextManager[object]: ...

    @abstractmethod
    def is_recording(self) -> bool:
        """False under `no_grad`."""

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
    def observe(self, tensor: Tensor, callback: Callable[[Tensor], None]) -> None:
        """Call back with the gradient of a computed tensor, and leave it as it is."""

    @abstractmethod
    def custom_gradient(
        self,
        tensor: Tensor,
        forward: Callable[[Tensor], Tensor],
        backward: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """`forward(tensor)`, whose gradient is `backward(gradient)`. Either may be the identity."""

    @abstractmethod
    def custom_function(
        self,
        forward: Callable[..., tuple[Tensor, Sequence[Tensor]]],
        backward: Callable[..., Sequence[Tensor | None]],
        *inputs: Tensor,
    ) -> Tensor:
        """`forward(*inputs)` gives a new tensor, and the tensors to keep for the backward pass.

        `backward(gradient, *kept)` gives each input's gradient, or None if it needs none.
        """

    @abstractmethod
    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def recompute(self, function: Callable[[], Any]) -> Any:
        """Call it without keeping its activations; the backward pass calls it again for them."""

    def saving_with(
        self, pack: Callable[[Tensor], Callable[[], Tensor]]
    ) -> AbstractContextManager[object]:
        """Keep `pack(tensor)` for the backward pass, in place of each tensor that it needs.

        Only of use with `Tensors.same_memory` and `Tensors.viewer_like`.
        """
        return nullcontext()
