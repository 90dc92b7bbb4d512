"""OneFlow's modules."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import oneflow as flow

from polymp import ops
from polymp.base.modules import TorchLikeModules
from polymp.interfaces.modules import StandIn
from polymp.interfaces.types import Module
from polymp.ops.products import checked_ids


class OneFlowModules(TorchLikeModules):
    def stand_in(self, layer: Module) -> StandIn | None:
        if isinstance(layer, flow.nn.Dropout):
            return StandIn(functools.partial(_drop, layer))
        if type(layer) is flow.nn.Embedding:
            return StandIn(functools.partial(_embed, layer))
        return None


def _embed(
    layer: flow.nn.Embedding, forward: Callable[..., Any], indices: flow.Tensor
) -> flow.Tensor:
    """Check the ids first, since one out of range would abort the process."""
    return forward(checked_ids(indices, layer.num_embeddings))


def _drop(
    layer: flow.nn.Dropout, forward: Callable[..., Any], x: flow.Tensor, addend: Any = None
) -> flow.Tensor:
    """Use polymp's dropout, since every `flow.nn.Dropout` starts from one fixed seed."""
    dropped = ops.dropout(x, layer.p, layer.training)
    return dropped if addend is None else dropped + addend
