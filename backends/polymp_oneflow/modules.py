"""OneFlow's modules."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import oneflow as flow

from polymp.base.modules import TorchLikeModules
from polymp.distributed.mesh import current_mesh
from polymp.interfaces.compiler import NotCompilable
from polymp.interfaces.modules import StandIn
from polymp.interfaces.types import Module
from polymp.ops.products import checked_ids
from polymp_oneflow.dropout import dropout

# How many last dimensions share one draw. A subclass with a `forward` of its own is left alone.
_SPATIAL_DIMS = {
    flow.nn.Dropout.forward: 0,
    flow.nn.Dropout1d.forward: 1,
    flow.nn.Dropout2d.forward: 2,
    flow.nn.Dropout3d.forward: 3,
}


class OneFlowModules(TorchLikeModules):
    def stand_in(self, layer: Module) -> StandIn | None:
        if (dims := _SPATIAL_DIMS.get(getattr(type(layer), "forward", None))) is not None:
            return StandIn(functools.partial(_drop, layer, dims))
        if type(layer) is flow.nn.Embedding:
            return StandIn(functools.partial(_embed, layer))
        if type(layer) in (flow.nn.RNN, flow.nn.GRU, flow.nn.LSTM):
            return StandIn(_recur)
        return None


def _embed(
    layer: flow.nn.Embedding, forward: Callable[..., Any], indices: flow.Tensor
) -> flow.Tensor:
    """Check the ids first, since one out of range would abort the process."""
    return forward(checked_ids(indices, layer.num_embeddings))


def _recur(forward: Callable[..., Any], input: Any, hx: Any = None) -> Any:
    if hx is None and flow.is_tensor(input) and input.is_global and current_mesh().dp_size > 1:
        raise NotCompilable(
            "In a graph, OneFlow's recurrent layers split their first state over the data ranks "
            "by layers and not by rows."
        )
    return forward(input, hx)


def _drop(
    layer: flow.nn.Dropout,
    spatial_dims: int,
    forward: Callable[..., Any],
    x: flow.Tensor,
    addend: Any = None,
) -> flow.Tensor:
    """Use polymp's dropout, since every `flow.nn.Dropout` starts from one fixed seed."""
    return dropout(spatial_dims, x, layer.p, layer.training, addend=addend)
