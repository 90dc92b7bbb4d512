"""Paddle's layers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import paddle

from polymp.base.modules import TorchLikeModules
from polymp.native import patching, walking
from polymp_paddle import host, private
from polymp_paddle.tensors import place


class Module(paddle.nn.Layer):
    """A `paddle.nn.Layer` that also takes PyTorch's spelling of `persistent`."""

    def register_buffer(
        self, name: str, tensor: paddle.Tensor, persistent: bool = True, **native: Any
    ) -> None:
        super().register_buffer(name, tensor, **{"persistable": persistent, **native})


class PaddleModules(TorchLikeModules):
    linear_is_transposed = True

    def __init__(self) -> None:
        super().__init__(paddle.nn.Layer, paddle.nn.Linear, Module)

    def move_(self, module: paddle.nn.Layer, device: str) -> None:
        module.to(place(device))

    @contextlib.contextmanager
    def adapted(self, model: paddle.nn.Layer) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in walking.distinct_layers(model):
                if type(layer) is paddle.nn.Linear and "forward" not in vars(layer):
                    stack.enter_context(patching.intercepted(layer, partial(_linear, layer)))
                elif isinstance(layer, paddle.nn.Embedding):
                    stack.enter_context(private.dense_gradient(layer))
            yield

    def is_statistic(self, module: paddle.nn.Layer, parameter: str) -> bool:
        return parameter in ("_mean", "_variance")


def _linear(layer: Any, _: Callable[..., Any], input: paddle.Tensor) -> paddle.Tensor:
    product, bias = host.matmul(input, layer.weight), layer.bias
    return product if bias is None else product + bias
