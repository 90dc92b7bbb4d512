"""Paddle's layers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import paddle

from polymp.base.modules import TorchLikeModules
from polymp.errors import SetupError
from polymp.interfaces.modules import StandIn
from polymp_paddle import host, private
from polymp_paddle.tensors import place


class Module(paddle.nn.Layer):
    """A `paddle.nn.Layer` that also takes PyTorch's spelling of `persistent`."""

    def register_buffer(
        self, name: str, tensor: paddle.Tensor, persistent: bool = True, **native: Any
    ) -> None:
        super().register_buffer(name, tensor, **{"persistable": persistent, **native})


class PaddleModules(TorchLikeModules):
    statistic_names = ("_mean", "_variance")
    linear_is_transposed = True
    state_reader = private.STATE_READER

    def __init__(self) -> None:
        super().__init__(paddle.nn.Layer, paddle.nn.Linear, Module)

    def move_(self, module: paddle.nn.Layer, device: str) -> None:
        module.to(place(device))

    def ported_forward(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @paddle.jit.not_to_static
        def guarded(self: Module, *args: Any, **kwargs: Any) -> Any:
            if not paddle.in_dynamic_mode():
                raise SetupError(
                    "Paddle cannot make a static graph of a port. Save it with polymp.save_model, "
                    "and run: polymp convert PORT OUT --to paddle-inference"
                )
            return forward(self, *args, **kwargs)

        result: Callable[..., Any] = guarded
        return result

    def stand_in(self, layer: Any) -> StandIn | None:
        if type(layer) is paddle.nn.Linear:
            return StandIn(partial(_linear, layer))
        if isinstance(layer, paddle.nn.Embedding):
            return StandIn(attributes=private.DENSE_GRADIENT)
        if private.is_fused_rnn(layer):
            return StandIn(partial(private.run_fused_rnn, layer))
        return None


def _linear(layer: Any, forward: Any, /, *args: Any, **kwargs: Any) -> paddle.Tensor:
    """Use the faster product, unless someone has given the layer another `forward`."""
    if forward != MethodType(paddle.nn.Linear.forward, layer):
        return forward(*args, **kwargs)
    (x,) = *args, *kwargs.values()
    product, bias = host.matmul(x, layer.weight), layer.bias
    return product if bias is None else product + bias
