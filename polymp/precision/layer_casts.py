"""The casts around a model's layers.

A weight is rounded where it enters a product, and nowhere else. `polymp.ops` does that for itself,
and autocast for the framework's functions. This does it for the framework's product layers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from polymp.interfaces.modules import PortableLayer
from polymp.interfaces.types import HALF_DTYPES, Module, Tensor
from polymp.native import walking
from polymp.native.patching import Patches, substituted
from polymp.native.roles import LayerRole, Role, sublayers
from polymp.native.walking import Slot
from polymp.numerics.masks import downcast_keeping_masks
from polymp.numerics.policy import Policy, multiplying, precision_context, running_product, upcast
from polymp.registry import backend
from polymp.support.tree import tree_map

# `weight_norm` computes `weight` from `weight_g` and `weight_v`; others use `weight_orig`.
_SOURCE_SUFFIXES = ("g", "v", "orig")


def declare_half(patches: Patches, row: LayerRole, policy: Policy) -> None:
    """Round what enters and leaves a layer, if it is a product that does not do so itself."""
    layer = row.layer
    if not row.is_product or isinstance(layer, PortableLayer):
        return
    if row.role == "embedding":  # rounding the rows that it gives comes to the same, and is cheaper
        patches.wrap(layer, functools.partial(_run_lookup, policy))
    elif walking.owns_parameters(layer) or parametrizations(layer):
        patches.convert_parameters(layer, _as_operand)
        for each in parametrizations(layer):
            patches.wrap(each, lambda compute: _as_operand(compute()))
        patches.wrap(
            layer, functools.partial(_run_product, policy, row.role, _hooked_weights(layer))
        )


def declare_fp32(patches: Patches, row: LayerRole) -> None:
    """Run a layer in fp32, whichever of its methods is called."""
    dtype = backend().tensors.dtype
    buffers = walking.slots(row.layer, parameters=False)
    run = functools.partial(_run_in_fp32, [s for s in buffers if dtype(s.tensor) in HALF_DTYPES])
    for method in row.methods:
        patches.wrap(row.layer, run, method)


def declare_weight_hooks(patches: Patches, layer: Module) -> None:
    """The hooks of `weight_norm` and `spectral_norm` compute their weight in fp32."""
    for hook in vars(layer).get("_forward_pre_hooks", {}).values():
        if hasattr(hook, "compute_weight"):
            patches.wrap(hook, functools.partial(_run_in_fp32, ()), "compute_weight")


def parametrizations(layer: Module) -> list[Module]:
    """The layers that each compute one of this layer's weights, whenever that is read."""
    holder = backend().modules.children(layer).get("parametrizations")
    return [] if holder is None else sublayers(holder)


def _hooked_weights(layer: Module) -> list[Slot]:
    """The places where hooks leave the weights that they compute before each call."""
    parts = (source.rpartition("_") for source in walking.real_parameter_table(layer))
    return [
        Slot(key, layer, table, key, is_parameter=False, persistent=False)
        for key in dict.fromkeys(key for key, _, suffix in parts if suffix in _SOURCE_SUFFIXES)
        for table in (vars(layer), backend().modules.buffers(layer))
        if backend().tensors.is_tensor(table.get(key))
    ]


def _as_operand(weight: Tensor) -> Tensor:
    policy = running_product()
    operand: Tensor = policy.downcast(weight) if policy else weight
    return operand


def _run_product(
    policy: Policy,
    role: Role,
    hooked: Collection[Slot],
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    cast = policy.downcast
    if role == "attention":  # looking for a mask takes time
        cast = functools.partial(downcast_keeping_masks, policy)
    args, kwargs = tree_map(cast, (args, kwargs))
    with substituted((slot, policy.downcast(slot.tensor)) for slot in hooked), multiplying(policy):
        return tree_map(cast, forward(*args, **kwargs))


def _run_lookup(policy: Policy, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map(upcast, (args, kwargs))  # a bag's factors must match its table
    return policy.downcast(forward(*args, **kwargs))


def _run_in_fp32(
    half_buffers: Sequence[Slot], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A layer that was cast to half precision as a whole runs on fp32 copies of its statistics."""
    copies = [(slot, slot.tensor, upcast(slot.tensor)) for slot in half_buffers]
    for slot, _, wide in copies:
        slot.table[slot.key] = wide
    try:
        args, kwargs = tree_map(upcast, (args, kwargs))
        with precision_context(None):
            return forward(*args, **kwargs)
    finally:
        for slot, buffer, wide in copies:
            if slot.tensor is wide and wide is not buffer:  # unless the layer has replaced it
                slot.table[slot.key] = buffer
                if slot.owner.training:
                    backend().tensors.copy_(buffer, wide)
