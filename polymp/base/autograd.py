"""Autograd primitives for a framework whose API follows PyTorch's.

The class takes the framework's top-level module, and calls its native function for every method,
the composed ones included. A backend overrides the methods where its framework differs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from polymp.interfaces.autograd import Autograd


class TorchLikeAutograd(Autograd):
    """`Autograd` through PyTorch's API, less `on_grad` and `recompute`, which vary too much.

    `function_base` is the framework's counterpart of `torch.autograd.Function`.
    """

    def __init__(self, framework: Any, function_base: type) -> None:
        self.framework = framework

        class CustomGradient(function_base):  # type: ignore[misc]
            @staticmethod
            def forward(context: Any, tensor: Any, rules: Any) -> Any:
                forward, context.rule = rules
                return self.distinct_from_input(forward(tensor), tensor)

            @staticmethod
            def backward(context: Any, gradient: Any) -> Any:
                return self.input_gradients(context.rule(gradient))

        class CustomFunction(function_base):  # type: ignore[misc]
            @staticmethod
            def forward(context: Any, *arguments: Any) -> Any:
                *inputs, (forward, context.rule) = arguments
                result, kept = forward(*inputs)
                context.save_for_backward(*kept)
                return result

            @staticmethod
            def backward(context: Any, gradient: Any) -> Any:
                return self.input_gradients(*context.rule(gradient, *context.saved_tensors))

        self._custom_gradient, self._custom_function = CustomGradient, CustomFunction

    def input_gradients(self, *gradients: Any) -> Any:
        """Return a custom function's gradients, with None for its last, non-tensor argument."""
        return *gradients, None

    def distinct_from_input(self, result: Any, given: Any) -> Any:
        """Return `result` as another object than the input, so autograd can tell them apart."""
        return self.detach(given) if result is given else result

    def no_grad(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self.framework.no_grad()
        return context

    def recording(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self.framework.enable_grad()
        return context

    def is_recording(self) -> bool:
        return bool(self.framework.is_grad_enabled())

    def requires_grad(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad)

    def set_requires_grad(self, tensor: Any, required: bool) -> None:
        tensor.requires_grad = required

    def is_leaf(self, tensor: Any) -> bool:
        return bool(tensor.is_leaf)

    def detach(self, tensor: Any) -> Any:
        return tensor.detach()

    def grad(self, tensor: Any) -> Any:
        return tensor.grad

    def set_grad(self, parameter: Any, gradient: Any) -> None:
        parameter.grad = gradient

    def observe(self, tensor: Any, callback: Callable[[Any], None]) -> None:
        tensor.register_hook(callback)

    def backward(self, outputs: Sequence[Any], gradients: Sequence[Any]) -> None:
        self.framework.autograd.backward(list(outputs), list(gradients))

    def custom_gradient(
        self, tensor: Any, forward: Callable[[Any], Any], backward: Callable[[Any], Any]
    ) -> Any:
        return self._custom_gradient.apply(tensor, (forward, backward))

    def custom_function(
        self, forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Any
    ) -> Any:
        return self._custom_function.apply(*inputs, (forward, backward))
