"""What casting needs to know about a layer, from conventions that the frameworks share."""

from __future__ import annotations

import functools
import re
from typing import Any

from polymp.interfaces.types import HALF_DTYPES, Module
from polymp.native import walking
from polymp.native.walking import Slot
from polymp.registry import backend

# Matching by name also finds the norms that model libraries define for themselves.
_FP32_CLASS = re.compile(r"(Norm([123][dD])?|Softmax|Loss)$")
# `weight_norm` computes `weight` from `weight_g` and `weight_v`; others use `weight_orig`.
_SOURCE_SUFFIXES = ("g", "v", "orig")
_PARAMETRIZATIONS = "parametrizations"


def is_norm(layer: Module) -> bool:
    """Whether it is a norm, a softmax or a loss. It may hold an activation, but no more weights."""
    inner = (each for child in children(layer) for each in walking.distinct_layers(child))
    kind: type = type(layer)
    return _has_norms_name(kind) and not any(map(walking.owns_parameters, inner))


def is_frameworks(layer: Module, name: str | None = None) -> bool:
    """Whether the layer's `forward` is the framework's own, and of the class with this name."""
    forward = getattr(type(layer), "forward", None)
    package = str(getattr(forward, "__module__", "")).partition(".")[0]
    is_named = name is None or any(base.__name__ == name for base in type(layer).__mro__)
    return package == backend().spec.framework and is_named


def is_product(layer: Module) -> bool:
    """Whether it looks like a linear, a convolution or an embedding: a `weight`, and no layers."""
    weight = walking.real_parameter_table(layer).get("weight")
    return weight is not None and not children(layer)


def children(layer: Module) -> list[Module]:
    """The layers directly inside this one, apart from those that compute its weights."""
    found = backend().modules.children(layer).items()
    return [child for name, child in found if child is not None and name != _PARAMETRIZATIONS]


def parametrizations(layer: Module) -> list[Module]:
    """The layers that each compute one of this layer's weights, whenever that is read."""
    holder = backend().modules.children(layer).get(_PARAMETRIZATIONS)
    return [] if holder is None else children(holder)


def weight_hooks(layer: Module) -> list[Any]:
    """The hooks of `weight_norm` and `spectral_norm`, which compute a weight before each call."""
    hooks = vars(layer).get("_forward_pre_hooks", {}).values()
    return [hook for hook in hooks if hasattr(hook, "compute_weight")]


def hooked_weights(layer: Module) -> dict[str, Slot]:
    """For each parameter from which a hook computes a weight, the place where it leaves that."""
    found = {}
    for source in walking.real_parameter_table(layer):
        key, _, suffix = source.rpartition("_")
        for table in (vars(layer), backend().modules.buffers(layer)):
            if suffix in _SOURCE_SUFFIXES and backend().tensors.is_tensor(table.get(key)):
                found[source] = Slot(key, layer, table, key, is_parameter=False, persistent=False)
    return found


def parameter_names(layer: Module, only_half: bool = False) -> list[str]:
    """The names of the layer's own parameters, without running statistics."""
    modules, dtype = backend().modules, backend().tensors.dtype
    return [
        key
        for key, value in walking.real_parameter_table(layer).items()
        if value is not None and key not in modules.statistic_names
        if not only_half or dtype(value) in HALF_DTYPES
    ]


def half_buffers(layer: Module) -> list[Slot]:
    """The half-precision buffers and running statistics of a layer and those inside it."""
    dtype = backend().tensors.dtype
    return [s for s in walking.slots(layer, parameters=False) if dtype(s.tensor) in HALF_DTYPES]


@functools.cache
def _has_norms_name(kind: type) -> bool:
    return any(_FP32_CLASS.search(base.__name__) for base in kind.__mro__)
