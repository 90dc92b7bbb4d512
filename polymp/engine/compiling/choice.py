"""Choosing the layers to compile."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from polymp.engine.recompute import outermost_layers
from polymp.errors import SetupError
from polymp.interfaces.precision import LayerChoice
from polymp.interfaces.types import Module
from polymp.native import walking
from polymp.native.roles import Roles, sublayers


def default_layers(
    roles: Roles, recomputed: Mapping[str, Module], runs_whole: bool
) -> dict[str, Module]:
    """The layers that `compile=True` means, by name.

    Those are the model's blocks, or else the model itself. A layer that cannot be compiled as one
    is opened, and its children are compiled: a container, a layer with a recomputed one inside, and
    the model unless it `runs_whole`, which it does not under ZeRO 3 or in a pipeline.
    """
    model = roles.model

    def opened(layer: Module) -> Iterator[Module]:
        is_whole = (runs_whole or layer is not model) and not _recomputed_inside(layer, recomputed)
        if is_whole and walking.is_callable(layer):
            yield layer
            return
        for child in filter(walking.parameter_slots, sublayers(layer)):
            yield from opened(child)

    layers = [layer for block in roles.blocks or [model] for layer in opened(block)]
    return outermost_layers(model, layers, "compile") if layers else {}


def named_layers(
    model: Module, choices: LayerChoice | Iterable[LayerChoice], recomputed: Mapping[str, Module]
) -> dict[str, Module]:
    """The layers that a user chose to compile, by name."""
    chosen = outermost_layers(model, choices, "compile")
    for name, layer in chosen.items():
        if inside := _recomputed_inside(layer, recomputed):
            raise SetupError(
                f"compile: {name or 'the model'} contains {inside[0]}, which is recomputed. "
                "Compile the recomputed layers, or layers inside them."
            )
    return chosen


def _recomputed_inside(layer: Module, recomputed: Mapping[str, Module]) -> list[str]:
    inner = {id(each) for each in walking.distinct_layers(layer)[1:]}
    return [name for name, each in recomputed.items() if id(each) in inner]
