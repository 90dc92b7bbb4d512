"""Choosing a model's FP8 linears, and giving them their records."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from polymp import nn
from polymp.distributed.mesh import current_mesh
from polymp.errors import SetupError
from polymp.interfaces.types import Module
from polymp.native import deferring, selecting, walking
from polymp.numerics.fp8_recipe import FP8
from polymp.precision.fp8.records import ROLES, ScalingRecord
from polymp.registry import backend
from polymp.support import listing

_ATTRIBUTE = "fp8_records"
_HEAD_NAMES = ("lm_head", "head")


def records_of(layer: Module) -> dict[str, ScalingRecord]:
    """A layer's scaling records by role. Only an FP8 linear has any."""
    records: dict[str, ScalingRecord] = vars(layer).get(_ATTRIBUTE, {})
    return records


def attach_records(
    model: Module, recipe: FP8, excluded: Collection[Module] = (), fresh: bool = False
) -> dict[str, Module]:
    """Give the chosen linears records, and return them by name.

    Unless `fresh`, a linear keeps the records that it has, if they follow this recipe.
    """
    chosen, everything = choose(model, recipe, excluded), walking.first_names(model)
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


def choose(model: Module, recipe: FP8, excluded: Collection[Module]) -> dict[str, Module]:
    """The linears that the recipe means, by name, less those inside the excluded layers."""
    own = nn.Linear, nn.ColumnParallelLinear, nn.RowParallelLinear, *_head_classes()
    linears = {
        name: layer
        for name, layer in walking.first_names(model).items()
        if isinstance(layer, own) or is_native_linear(layer)
    }
    wanted: Any = recipe.layers
    if wanted is None:
        heads = _heads(linears)
        chosen = {name: layer for name, layer in linears.items() if name not in heads}
    elif callable(wanted) and not isinstance(wanted, (type, backend().modules.base)):
        chosen = {name: layer for name, layer in linears.items() if wanted(name, layer)}
    else:
        inside = _ids_inside(selecting.select(model, wanted, "FP8's layers").values())
        chosen = {name: layer for name, layer in linears.items() if id(layer) in inside}
    kept = _ids_inside(excluded)
    chosen = {name: layer for name, layer in chosen.items() if id(layer) not in kept}
    if not chosen:
        raise SetupError(
            "No layer would run in FP8. Choose some with polymp.FP8(layers=...). The model's "
            f"linears: {listing.abridged(list(linears)) or 'none'}."
        )
    return chosen


def _heads(linears: dict[str, Module]) -> list[str]:
    """The output heads: linears that say so by class or name, or else the last of several."""
    named = [
        name
        for name, layer in linears.items()
        if isinstance(layer, _head_classes()) or name.rpartition(".")[2] in _HEAD_NAMES
    ]
    return named or list(linears)[1:][-1:]


def _head_classes() -> tuple[type, ...]:
    return nn.VocabParallelHead, nn.RewardModelLinear


def _ids_inside(parents: Collection[Module]) -> set[int]:
    return {id(layer) for parent in parents for layer in walking.distinct_layers(parent)}
