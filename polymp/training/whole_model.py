"""Copying a model that a trainer has sharded, with its weights whole again."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from polymp.distributed.mesh import Mesh, running_alone
from polymp.interfaces.modules import PortableLayer
from polymp.interfaces.types import Module, Tensor
from polymp.native import patching, walking
from polymp.precision.fp8.choice import records_of
from polymp.registry import backend
from polymp.support.tree import tree_leaves


def whole_copy(model: Module, state: Mapping[str, Tensor], mesh: Mesh) -> Module:
    """Return a copy that runs on one rank. It takes over the tensors of `state`."""
    with running_alone() as alone:
        whole = _copy_with_hooks(model, _stand_ins(model) | {id(mesh.tp_group): alone.tp_group})
    autograd = backend().autograd
    for slot, original in zip(walking.slots(whole), walking.slots(model), strict=True):
        if slot.persistent:
            backend().tensors.set_storage_(slot.tensor, state[slot.name])
        if slot.is_parameter:  # OneFlow's copy of a frozen parameter is not frozen
            autograd.set_requires_grad(slot.tensor, autograd.requires_grad(original.tensor))
        if split := slot.split:
            vars(slot.owner)["splits"][slot.key] = replace(split, padded_size=split.size)
    for layer in walking.distinct_layers(whole):
        if isinstance(layer, PortableLayer):
            layer.sequence_parallel = False
        if mesh.sequence_parallel:  # it may call `ops.split_sequence`, which asks the mesh
            patching.wrap_for_good(layer, _run_alone)
    return whole


def _copy_with_hooks(model: Module, copies: dict[int, Any]) -> Module:
    """OneFlow leaves hooks out of a copy, which would freeze a weight under `weight_norm`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The module hooks will not be remained")
        result = copy.deepcopy(model, copies)
    for layer in walking.distinct_layers(model):
        for name, hooks in vars(layer).items():
            if name.endswith("_hooks") and isinstance(hooks, dict) and hooks:
                vars(copies[id(layer)])[name] = copy.deepcopy(hooks, copies)
    return result


def _stand_ins(model: Module) -> dict[int, Any]:
    """What the copy gets in place of some of the model's objects, by their `id`."""
    tensors, found = backend().tensors, dict[int, Any]()
    parameters = {id(slot.tensor) for slot in walking.parameter_slots(model)}
    for layer in walking.distinct_layers(model):
        if records := records_of(layer):
            found[id(records)] = {}
        # A tensor that the last pass left on a layer, as `weight_norm` does, cannot be copied.
        for value in filter(tensors.is_tensor, tree_leaves(vars(layer))):
            if backend().autograd.requires_grad(value) and id(value) not in parameters:
                found[id(value)] = tensors.clone(value)
    return found


def _run_alone(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with running_alone():
        return forward(*args, **kwargs)
