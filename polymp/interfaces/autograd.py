"""The contract of a backend's automatic differentiation."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from polymp.interfaces.types import Tensor
from polymp.support import frames


class Autograd(ABC):
    """A backend's primitives for gradients, over the framework's own autograd."""

    saving_contexts_nest = True
    """Whether the framework's checkpointing can start inside `saving_with`.

    If not, ZeRO 3 enters that only around layers without children.
    """

    @abstractmethod
    def no_grad(self) -> AbstractContextManager[object]:
        """Return a context in which operators are not recorded for a backward pass."""

    @abstractmethod
    def is_recording(self) -> bool:
        """Tell whether operators are being recorded, which they are not under `no_grad`."""

    @abstractmethod
    def requires_grad(self, tensor: Tensor) -> bool:
        """Tell whether a backward pass computes a gradient for the tensor."""

    @abstractmethod
    def set_requires_grad(self, tensor: Tensor, required: bool) -> None:
        """Make a leaf tensor trainable, or freeze it."""

    @abstractmethod
    def detach(self, tensor: Tensor) -> Tensor:
        """Return the same values, through which no gradient flows. They may share memory."""

    @abstractmethod
    def grad(self, tensor: Tensor) -> Tensor | None:
        """Return a leaf's accumulated gradient itself, dense and not a copy, or None."""

    @abstractmethod
    def set_grad(self, parameter: Tensor, gradient: Tensor | None) -> None:
        """Make `gradient` the parameter's gradient, without copying it.

        Later backward passes accumulate into its memory. None clears the gradient, so that the
        framework's optimizers skip the parameter.
        """

    @abstractmethod
    def on_grad(self, parameter: Tensor, callback: Callable[[], None]) -> None:
        """Call `callback` once per backward pass, after the gradient has accumulated."""

    @abstractmethod
    def observe(self, tensor: Tensor, callback: Callable[[Tensor], None]) -> None:
        """Call `callback` with the gradient of a non-leaf tensor, and leave that unchanged."""

    @abstractmethod
    def custom_function(
        self,
        forward: Callable[..., tuple[Tensor, Sequence[Tensor]]],
        backward: Callable[..., Sequence[Tensor | None]],
        *inputs: Tensor,
    ) -> Tensor:
        """Apply a function with a hand-written gradient, like PyTorch's `autograd.Function`.

        Args:
            forward: `forward(*inputs)` runs unrecorded. It returns the result, which is none of
                the inputs, and the tensors to save for the backward pass.
            backward: `backward(gradient, *saved)` returns each input's gradient, or None for an
                input that needs none.
            inputs: The tensors that the result depends on.
        """

    @abstractmethod
    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Run one backward pass from all of `outputs`, given the gradient of each."""

    @abstractmethod
    def recompute(self, function: Callable[[], Any]) -> Any:
        """Call `function` under activation checkpointing, and return its result.

        Its activations are dropped, and the backward pass calls it again. The tensors that it
        closes over must get their gradients, as in PyTorch's non-reentrant checkpointing. The
        caller restores the random state.
        """

    def custom_gradient(
        self,
        tensor: Tensor,
        forward: Callable[[Tensor], Tensor],
        backward: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Return `forward(tensor)`, with `backward(gradient)` as the gradient of `tensor`.

        Either function may return its argument.
        """

        def run(x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
            result = forward(x)
            return self.detach(x) if result is x else result, ()

        return self.custom_function(run, lambda gradient: [backward(gradient)], tensor)

    def recording(self) -> AbstractContextManager[object]:
        """Return a context in which operators are recorded, also inside `no_grad`."""
        return nullcontext()

    def inference(self) -> AbstractContextManager[object]:
        """Return `no_grad`, or a faster context whose tensors autograd may never use."""
        return self.no_grad()

    def saving_with(
        self, pack: Callable[[Tensor], Callable[[], Tensor]]
    ) -> AbstractContextManager[object]:
        """Return a context in which autograd saves `pack(tensor)` in place of each tensor.

        The backward pass calls what `pack` returned to get the tensor back. With it, ZeRO 3 frees
        gathered weights between the two passes. That also takes `Tensors.same_memory` and
        `Tensors.viewer_like`.
        """
        return nullcontext()

    def is_in_nested_backward(self) -> bool:
        """Tell a gradient hook whether a custom function's `backward` started the running pass.

        Reentrant checkpointing does that, so one outer pass may call a weight's hook many times.
        """
        return False

    def on_backward_end(self, callback: Callable[[], None]) -> Callable[[], bool] | None:
        """From a gradient hook, arrange a call for when the running backward pass is over.

        If the pass fails, the call may come late. The function that is returned therefore tells
        whether the pass may still be running. None means that no call could be arranged.
        """
        for frame in frames.outwards(inspect.currentframe()):
            if frame.f_code.co_name in ("backward", "_backward", "grad"):
                return frames.on_return(frame, callback)
        return None

    def is_leaf(self, tensor: Tensor) -> bool:
        """Tell whether no recorded operator made the tensor. False is safe, but leaks hooks."""
        return False

    def may_have_hooks(self, parameter: Tensor) -> bool:
        """Tell whether a hook may be waiting for the parameter's gradient. True is always safe.

        Without one, ZeRO 3 sums a block's gradients together, and past autograd. A custom
        gradient must then be allowed to be None, and `Tensors.copy_` must take a strided target.
        """
        return True
