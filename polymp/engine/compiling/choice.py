"""Choosing the layers to compile."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from polymp.engine.recompute import outermost_layers
from polymp.errors import SetupError
from polymp.interfaces.modules import ModelMethods
from polymp.interfaces.precision import LayerChoice
from polymp.interfaces.types import Module
from polymp.native import walking
from polymp.registry import backend


def repeated_blocks(
    model: Module, recomputed: Mapping[str, Module], runs_whole: bool
) -> dict[str, Module]:
    """The layers that `compile=True` means, by name.

    Those are the model's `recompute_layers()`, or else the blocks of which a container holds
    several, or else the model itself. A layer that cannot be compiled as one is opened, and its
    children are compiled: a container, a layer with a recomputed one inside, and the model unless
    it `runs_whole`, which it does not under ZeRO 3 or in a pipeline.
    """
    declared = ModelMethods.of(model).recompute_layers
    blocks = list(declared() if declared else _repeated_children(model)) or [model]

    def opened(layer: Module) -> Iterator[Module]:
        is_whole = (runs_whole or layer is not model) and not _recomputed_inside(layer, recomputed)
        if is_whole and walking.is_callable(layer):
            yield layer
            return
        for child in filter(walking.parameter_slots, _children(layer)):
            yield from opened(child)

    layers = [layer for block in blocks for layer in opened(block)]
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


def _repeated_children(layer: Module) -> Iterator[Module]:
    """The outermost composite layers with weights that share their class with a sibling."""
    children = _children(layer)
    siblings = Counter(map(type, children))
    for child in children:
        is_block = (
            walking.is_callable(child) and _children(child) and walking.parameter_slots(child)
        )
        inner = list(_repeated_children(child))
        # A stage of a network repeats too, but it is its blocks that are alike.
        is_stage = inner == _children(child)
        is_listed = all(key.isdecimal() for key in backend().modules.children(layer))
        if is_block and is_listed and siblings[type(child)] > 1 and not is_stage:
            yield child
        else:
            yield from inner


def _recomputed_inside(layer: Module, recomputed: Mapping[str, Module]) -> list[str]:
    inner = {id(each) for each in walking.distinct_layers(layer)[1:]}
    return [name for name, each in recomputed.items() if id(each) in inner]


def _children(layer: Module) -> list[Module]:
    return [child for child in backend().modules.children(layer).values() if child is not None]
