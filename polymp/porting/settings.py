"""The rates and regularizers that a port's parameters have from their original."""

from __future__ import annotations

from collections.abc import Mapping

from polymp.interfaces.types import Module
from polymp.interfaces.weights import ParameterSettings
from polymp.native import walking
from polymp.registry import backend
from polymp.weights.entries import without_wrappers

_KEPT = "ported_settings"


def give_settings(model: Module, settings: Mapping[str, ParameterSettings]) -> None:
    """Where parameters cannot hold settings, the model does: by name, which outlasts a split."""
    slots = {slot.name: slot for slot in walking.slots(model)}
    keep = backend().tensors.keep_settings
    if left := {name: own for name, own in settings.items() if not keep(slots[name].tensor, own)}:
        vars(model)[_KEPT] = left


def ported_settings(model: Module) -> dict[int, ParameterSettings]:
    """Return the settings that the ports inside a model hold, by each parameter's `id`."""
    ports = (layer for layer in walking.distinct_layers(model) if _KEPT in vars(layer))
    return {
        id(slot.tensor): own
        for port in ports
        for slot in walking.slots(port)
        if (own := vars(port)[_KEPT].get(without_wrappers(slot.name)))
    }
