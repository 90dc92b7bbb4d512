"""Noticing a model that is trained in evaluation mode, as `from_pretrained` returns it."""

from __future__ import annotations

import warnings

from polymp.interfaces.types import Module
from polymp.native import roles, walking
from polymp.registry import backend
from polymp.weights import rules


class ModeCheck:
    """Gives each trainer at most one warning, and looks again only if a layer's mode changes."""

    def __init__(self) -> None:
        self._has_warned, self._modes = False, list[bool]()

    def warn_once(self, model: Module, layers: list[Module]) -> None:
        modes, before = [layer.training for layer in layers], self._modes
        self._modes = modes
        if not self._has_warned and modes != before and (message := _forgotten_mode(model)):
            self._has_warned = True
            warnings.warn(message, stacklevel=4)


def _forgotten_mode(model: Module) -> str | None:
    """Return a warning if dropout or BatchNorm is idle in a part of the model that trains.

    A frozen part, or a single layer that was put in evaluation mode, is taken to be meant.
    """
    requires_grad = backend().autograd.requires_grad
    for name, part in walking.walk(model):
        if part.training or (name and not backend().modules.children(part)):
            continue
        idle = [each for each in walking.distinct_layers(part) if _is_idle(each)]
        if idle and any(requires_grad(slot.tensor) for slot in walking.parameter_slots(part)):
            return (
                f"{name or 'The model'} is in evaluation mode, so its {type(idle[0]).__name__} "
                "layers do not act as in training. Call model.train(), unless that is meant."
            )
    return None


def _is_idle(layer: Module) -> bool:
    """Whether training mode would change what the layer does."""
    if layer.training:
        return False
    return rules.kind_of(layer) == "batch_norm" or any(roles.dropout_rates(layer).values())
