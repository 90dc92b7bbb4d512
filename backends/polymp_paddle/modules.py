"""Paddle's layers."""

from __future__ import annotations

from typing import Any

import paddle

from polymp.base.torch_like import TorchLikeModules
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

    def is_statistic(self, module: paddle.nn.Layer, parameter: str) -> bool:
        return parameter in ("_mean", "_variance")
