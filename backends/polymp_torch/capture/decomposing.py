"""Asking PyTorch to write an operator with simpler ones."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from polymp_torch.capture import private


def operator_name(target: Any) -> str:
    """Return "add" for every overload of `aten.add` and `aten.add_`."""
    schema = private.schema_of(target)
    name: str = schema.name.partition("::")[2] if schema else target.__name__
    return name if name.endswith("__") else name.removesuffix("_")


def decomposed(node: Node) -> GraphModule | None:
    """Return a graph from the node's `all_input_nodes` to its result, without its operator."""
    operator, inputs = _out_of_place(node.target), node.all_input_nodes
    # An operator that is only a composite of others is not in the tables, but decomposes anyway.
    function = private.decomposition_of(operator) or operator

    def call(*values: Any) -> Any:
        given = dict(zip(inputs, values, strict=True))
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
        return function(*args, **kwargs)

    try:
        values = [each.meta["val"] for each in inputs]
        examples = [x.detach() if torch.is_tensor(x) else x for x in values]
        module = make_fx(call, tracing_mode="symbolic")(*examples)
    except Exception:  # a decomposition may decline in any way, and the operator is then missing
        return None
    return None if any(each.target is operator for each in module.graph.nodes) else module


def _out_of_place(operator: Any) -> Any:
    packet = getattr(getattr(torch.ops, operator.namespace), operator_name(operator), None)
    return getattr(packet, private.schema_of(operator).overload_name or "default", operator)
