"""Paddle's autograd."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle.distributed.fleet.utils import recompute

from polymp.base.autograd import TorchLikeAutograd
from polymp.support.frames import is_called_from
from polymp_paddle import private


class _Anchor(paddle.autograd.PyLayer):
    """A dummy result that depends on all of its inputs, and gives them no gradient."""

    @staticmethod
    def forward(context: Any, *inputs: paddle.Tensor) -> paddle.Tensor:
        context.count = len(inputs)
        return private.empty_on_cpu([1])

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> tuple[None, ...]:
        return (None,) * context.count


class _Function(paddle.autograd.PyLayer):
    """A custom function whose inputs come as one list, which begins with an `_Anchor` of them.

    Under `paddle.grad`, a PyLayer must not return a gradient that was not asked for, and is not
    told which those are. Of a list, Paddle checks only the first, and the anchor is always needed.
    """

    @staticmethod
    def forward(context: Any, anchored: list[paddle.Tensor], rules: Any) -> paddle.Tensor:
        forward, context.rule = rules
        result, kept = forward(*anchored[1:])
        # Recomputation gives a saved tensor back without its strides, and so with other values.
        context.save_for_backward(*(x if x.is_contiguous() else x.contiguous() for x in kept))
        return result

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> list[paddle.Tensor | None]:
        return [None, *context.rule(gradient, *context.saved_tensor())]


class PaddleAutograd(TorchLikeAutograd):
    saving_contexts_nest = False
    _saved_tensor_hooks: Any = None

    def input_gradients(self, *gradients: paddle.Tensor | None) -> Any:
        return gradients

    def custom_function(
        self, forward: Callable[..., Any], backward: Callable[..., Any], *inputs: paddle.Tensor
    ) -> paddle.Tensor:
        return _Function.apply([_Anchor.apply(*inputs), *inputs], (forward, backward))

    def distinct_from_input(self, result: paddle.Tensor, given: paddle.Tensor) -> paddle.Tensor:
        return private.alias(given) if result is given else result

    def set_grad(self, parameter: paddle.Tensor, gradient: paddle.Tensor | None) -> None:
        private.set_grad(parameter, gradient)

    def on_grad(self, parameter: paddle.Tensor, callback: Callable[[], None]) -> None:
        private.on_grad(parameter, callback)

    def is_in_nested_backward(self) -> bool:
        return is_called_from(paddle.autograd.py_layer.PyLayerBackward.backward)

    def recompute(self, function: Callable[[], Any]) -> Any:
        # Paddle warns unless one of the arguments needs a gradient.
        marker = paddle.to_tensor(0.0, stop_gradient=False)
        # Paddle allows one pair of saved-tensor hooks at a time, and its recompute needs its own.
        outer = self._saved_tensor_hooks
        if outer:
            outer.__exit__(None, None, None)
        try:
            options = {"use_reentrant": False, "preserve_rng_state": False}
            return recompute(lambda _: function(), marker, **options)
        finally:
            if outer:
                outer.__enter__()

    @contextlib.contextmanager
    def saving_with(self, pack: Callable[[Any], Any]) -> Iterator[None]:
        hooks = paddle.autograd.saved_tensors_hooks(pack, lambda unpack: unpack())
        with contextlib.ExitStack() as stack:
            # Paddle refuses a second pair inside recompute, which then saves no weight anyway.
            with contextlib.suppress(ValueError):
                stack.enter_context(hooks)
                self._saved_tensor_hooks = hooks
                stack.callback(setattr, self, "_saved_tensor_hooks", None)
            yield


AUTOGRAD = PaddleAutograd(paddle, paddle.autograd.PyLayer)
