"""Turning dropout off, since no two frameworks draw the same masks."""

from __future__ import annotations

import re

from polymp.distributed.mesh import current_mesh
from polymp.interfaces.types import Module
from polymp.native import walking
from polymp.native.patching import Patches

_LAYER = re.compile(r"Dropout|DropPath|StochasticDepth")
_RATE = re.compile(r"p|.*drop.*")


def without_dropout(model: Module) -> Patches:
    """Zero the rates that layers keep. A constant passed to a native function is out of reach."""
    random = current_mesh().random

    def zero_rates(patches: Patches) -> None:
        patches.override(random, "drops", False)
        for layer in walking.distinct_layers(model):
            for name, value in vars(layer).items():
                is_rate = isinstance(value, float) and _RATE.fullmatch(name)
                if is_rate and (name != "p" or _LAYER.search(type(layer).__name__)):
                    patches.override(layer, name, 0.0)

    return Patches(model, zero_rates)
