"""OneFlow's modules."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import oneflow as flow

from polymp import layers, ops
from polymp.base.torch_like import TorchLikeModules
from polymp.interfaces.types import Module


class OneFlowModules(TorchLikeModules):
    @contextlib.contextmanager
    def independent_dropout(self, model: Module) -> Iterator[None]:
        """Every `flow.nn.Dropout` has a generator of its own, and all start from one fixed seed."""
        with contextlib.ExitStack() as stack:
            for layer in layers.distinct_layers(model):
                if isinstance(layer, flow.nn.Dropout):
                    stack.enter_context(layers.intercepted(layer, functools.partial(_drop, layer)))
            yield


def _drop(
    layer: flow.nn.Dropout, forward: Callable[..., Any], x: flow.Tensor, addend: Any = None
) -> flow.Tensor:
    dropped = ops.dropout(x, layer.p, layer.training)
    return dropped if addend is None else dropped + addend
