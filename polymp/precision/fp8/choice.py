"""Choosing a model's FP8 linears, and giving them their records."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from polymp import nn
from polymp.distributed.mesh import current_mesh
from polymp.errors import SetupError
from polymp.interfaces.types import Module
from polymp.native import deferring, selecting, walking
from polymp.native.roles import Roles
from polymp.numerics.fp8_recipe import FP8
from polymp.precision.fp8.scaling_records import ROLES, ScalingRecord
from polymp.registry import backend
from polymp.support import listing

_ATTRIBUTE = "fp8_records"


def records_of(layer: Module) -> dict[str, ScalingRecord]:
    """A layer's scaling records by role. Only an FP8 linear has any."""
    records: dict[str, ScalingRecord] = vars(layer).get(_ATTRIBUTE, {})
    return records


def attach_records(
    roles: Roles, recipe: FP8, excluded: Collection[int] = (), fresh: bool = False
) -> dict[str, Module]:
    """Give the chosen linears records, and return them by name.

    Unless `fresh`, a linear keeps the records that it has, if they follow this recipe.
    """
    chosen, everything = choose(roles, recipe, excluded), {row.name: row.layer for row in roles}
    known = {
        name: records["input"] for name in everything if (records := records_of(everything[name]))
    }
    kept = {name for name in chosen.keys() & known if known[name].recipe == recipe and not fresh}
    locked = [name for name, record in known.items() if record.buffers]
    if locked and not fresh and not kept == chosen.keys() == known.keys():
        raise SetupError(
            f"A ScalingState holds {listing.abridged(locked)} under another recipe. Wrap the model "
            "first, and then register it."
        )
    for name in known.keys() - kept:
        del vars(everything[name])[_ATTRIBUTE]
    for name in chosen.keys() - kept:
        is_placed = not deferring.unfilled(chosen[name])
        device = (walking.device_of(chosen[name]) or "cpu") if is_placed else current_mesh().device
        vars(chosen[name])[_ATTRIBUTE] = {
            role: ScalingRecord(format, recipe, device) for role, format in ROLES.items()
        }
    return chosen


def is_native_linear(layer: Module) -> bool:
    """Whether it is exactly the framework's `Linear`.

    A subclass may compute something else, or be read by its parent and never called.
    """
    return type(layer) is backend().modules.linear


def choose(roles: Roles, recipe: FP8, excluded: Collection[int]) -> dict[str, Module]:
    """The linears that the recipe means, by name, less those whose `id` is excluded."""
    own = (
        nn.Linear,
        nn.ColumnParallelLinear,
        nn.RowParallelLinear,
        nn.VocabParallelHead,
        nn.RewardModelLinear,
    )
    linears = {
        row.name: row.layer
        for row in roles
        if isinstance(row.layer, own) or is_native_linear(row.layer)
        if not row.name.endswith((".lora_A", ".lora_B"))  # too narrow to gain, and they start at 0
    }
    wanted: Any = recipe.layers
    if wanted is None:
        chosen = {name: layer for name, layer in linears.items() if roles[layer].role == "linear"}
    elif callable(wanted) and not isinstance(wanted, (type, backend().modules.base)):
        chosen = {name: layer for name, layer in linears.items() if wanted(name, layer)}
    else:
        parents = selecting.select(roles.model, wanted, "FP8's layers").values()
        inside = {id(layer) for parent in parents for layer in walking.distinct_layers(parent)}
        chosen = {name: layer for name, layer in linears.items() if id(layer) in inside}
    chosen = {name: layer for name, layer in chosen.items() if id(layer) not in excluded}
    if not chosen:
        raise SetupError(
            "No layer would run in FP8. Choose some with polymp.FP8(layers=...). The model's "
            f"linears: {listing.abridged(list(linears)) or 'none'}."
        )
    return chosen
