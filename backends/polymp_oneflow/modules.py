"""OneFlow's modules."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import oneflow as flow

from polymp import ops
from polymp.base.modules import TorchLikeModules
from polymp.interfaces.types import Module
from polymp.native import patching, walking
from polymp.ops.products import checked_ids


class OneFlowModules(TorchLikeModules):
    @contextlib.contextmanager
    def adapted(self, model: Module) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in walking.distinct_layers(model):
                if isinstance(layer, flow.nn.Dropout):
                    stack.enter_context(
                        patching.intercepted(layer, functools.partial(_drop, layer))
                    )
                elif type(layer) is flow.nn.Embedding:
                    stack.enter_context(
                        patching.intercepted(layer, functools.partial(_embed, layer))
                    )
            yield


def _embed(
    layer: flow.nn.Embedding, forward: Callable[..., Any], indices: flow.Tensor
) -> flow.Tensor:
    """An id out of range would abort the process."""
    return forward(checked_ids(indices, layer.num_embeddings))


def _drop(
    layer: flow.nn.Dropout, forward: Callable[..., Any], x: flow.Tensor, addend: Any = None
) -> flow.Tensor:
    """Every `flow.nn.Dropout` has a generator of its own, and all start from one fixed seed."""
    dropped = ops.dropout(x, layer.p, layer.training)
    return dropped if addend is None else dropped + addend
