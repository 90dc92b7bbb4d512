"""Choosing a model's layers by name pattern, class or identity."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import cast

from polymp.errors import SetupError
from polymp.interfaces.precision import LayerChoice
from polymp.interfaces.types import Module
from polymp.native.walking import walk
from polymp.registry import backend
from polymp.support.listing import abridged


def matches(name: str, pattern: str) -> bool:
    """Whether a shell-style pattern matches the whole name, or its end after a dot."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


def select(
    model: Module, choices: LayerChoice | Iterable[LayerChoice], setting: str
) -> dict[str, Module]:
    """Return the chosen layers by name, in the model's order. A choice must match some layer."""
    layers = dict(walk(model))
    is_one = isinstance(choices, (str, type, backend().modules.base))
    chosen: set[str] = set()
    for choice in cast(Iterable[LayerChoice], [choices] if is_one else choices):
        found = {name for name, layer in layers.items() if _is_chosen(name, layer, choice)}
        if not found:
            listed = abridged([name for name in layers if name])
            raise SetupError(f"{setting}: {choice!r} matches no layer. The model has: {listed}")
        chosen |= found
    return {name: layer for name, layer in layers.items() if name in chosen}


def _is_chosen(name: str, layer: Module, choice: LayerChoice) -> bool:
    if isinstance(choice, str):
        return bool(name) and matches(name, choice)
    return isinstance(layer, choice) if isinstance(choice, type) else layer is choice
