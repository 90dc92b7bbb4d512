"""Dropout in a recorded run: with keyed masks, or off."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from polymp.comparing.trace import HELD_OFF
from polymp.distributed.mesh import current_mesh
from polymp.interfaces.types import Module
from polymp.native import roles, walking
from polymp.native.patching import Patches
from polymp.numerics.keyed_dropout import recurrent_rates, redirect_functions


def turn_off(patches: Patches) -> None:
    patches.override(current_mesh().random, "drops", False)
    redirect_functions(patches)
    for layer in walking.distinct_layers(patches.model):
        _zero_rates(layer, patches)


def hold_off_own_draws(note: Callable[[str, float, float], None], patches: Patches) -> None:
    """Turn off the layers that no keyed mask reaches, and `note` their rates to be compared.

    Those are stock recurrent layers, and a `DropPath` or its like once it is seen to draw from the
    framework's own generator.
    """
    for layer in walking.distinct_layers(patches.model):
        is_own = roles.role_of(layer) == "dropout" and roles.author_of(layer) == "user"
        if is_own or recurrent_rates(layer):
            patches.wrap(layer, _HeldOff(layer, note, is_held=not is_own).run)


class _HeldOff:
    def __init__(
        self, layer: Module, note: Callable[[str, float, float], None], is_held: bool
    ) -> None:
        self._layer, self._note, self._is_held = layer, note, is_held
        self._zeroed = Patches(layer, functools.partial(_zero_rates, layer))

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        keyed, rates = current_mesh().random.keyed, roles.dropout_rates(self._layer)
        if not (keyed and self._layer.training and any(rates.values())):
            return forward(*args, **kwargs)
        if not self._is_held:
            before = keyed.notice_other_draws()
            result = forward(*args, **kwargs)
            if keyed.notice_other_draws() == before:
                return result
            self._is_held, keyed.other_draws = True, before
        for name, rate in rates.items():
            self._note(f"{HELD_OFF} {name}", rate, rate)
        with self._zeroed:
            return forward(*args, **kwargs)


def _zero_rates(layer: Module, patches: Patches) -> None:
    for name in roles.dropout_rates(layer):
        patches.override(layer, name, 0.0)
