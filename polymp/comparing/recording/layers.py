"""Describing a live model's layers for a trace."""

from __future__ import annotations

import math
from collections import defaultdict

from polymp.comparing.trace import Layer
from polymp.interfaces.types import Module
from polymp.native import walking
from polymp.registry import backend
from polymp.weights import entries, rules

# The attributes that ports often get wrong, less a leading underscore, under one name for each.
_SETTINGS = {
    "eps": "epsilon",
    "epsilon": "epsilon",
    "variance_epsilon": "epsilon",
    "momentum": "momentum",
    "negative_slope": "negative slope",
    "num_heads": "number of heads",
    "num_groups": "number of groups",
}


def describe_layers(model: Module) -> dict[str, Layer]:
    """Describe each layer under the first of its names."""
    tensors: dict[int, list[str]] = defaultdict(list)
    for names in entries.by_tensor(entries.describe(model)).values():
        for entry in names:
            tensors[id(entry.slot.owner)].append(names[0].name)
    return {
        name: Layer(
            type(layer).__name__,
            rules.kind_of(layer) or "",
            backend().name if _is_native(layer) else "",
            tuple(dict.fromkeys(tensors[id(layer)])),
            _settings(layer),
        )
        for name, layer in walking.first_names(model).items()
    }


def _is_native(layer: Module) -> bool:
    package, base = f"{backend().spec.framework}.", backend().modules.base
    return any(
        each is not base and issubclass(each, base) and each.__module__.startswith(package)
        for each in type(layer).__mro__
    )


def _settings(layer: Module) -> dict[str, float | str]:
    found: dict[str, float | str] = {"mode": "training" if layer.training else "evaluation"}
    for attribute, value in vars(layer).items():
        name = attribute.lstrip("_")
        if name in _SETTINGS and isinstance(value, (int, float)) and math.isfinite(value):
            found[_SETTINGS[name]] = float(value)
        elif name == "approximate":  # a flag in some frameworks, and a word in others
            found["approximation"] = "none" if value in (False, "none") else "tanh"
    return found
