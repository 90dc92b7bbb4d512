"""Noticing cheaply that a model has changed between two steps."""

from __future__ import annotations

import operator
import sys
from itertools import chain, compress

from polymp.interfaces.types import Module, Tensor
from polymp.native import walking
from polymp.registry import backend

_values = operator.methodcaller("values")


class Fingerprint:
    """What a model consisted of at one time: its layers, its parameters and their forms.

    It holds them all, so their `id`s stay valid after they have left the model. Unless it
    is `of_tensors`, it knows parameters only by name and dtype, so that others may stand in.
    """

    def __init__(self, model: Module, of_tensors: bool = True) -> None:
        self.layers, self._of_tensors = walking.distinct_layers(model), of_tensors
        slots = walking.parameter_slots(model) if of_tensors else []
        self.parameters: list[Tensor] = [slot.tensor for slot in slots]
        self._members, self._trains = self._current_members(), self._current_flags()
        self.accept_forms()

    def accept_forms(self) -> None:
        """Take the parameters' present shapes as given, since an engine may have sharded them."""
        self._forms = list(map(backend().tensors.form, self.parameters))

    def has_changed(self) -> bool:
        return (
            self.has_other_members()
            or self._current_flags() != self._trains
            or list(map(backend().tensors.form, self.parameters)) != self._forms
        )

    def has_other_members(self) -> bool:
        """Whether a layer, a parameter or a persistent buffer has come, gone or been renamed."""
        now = self._current_members()
        return len(now) != len(self._members) or any(map(operator.is_not, now, self._members))

    def reformed(self) -> list[Tensor]:
        """The parameters that now have another shape, dtype, device or order in memory."""
        pairs = zip(self.parameters, self._forms, strict=True)
        return [parameter for parameter, form in pairs if backend().tensors.form(parameter) != form]

    def shapes(self) -> dict[int, tuple[int, ...]]:
        """The shape that each parameter had, by its `id`."""
        return {id(p): tuple(form[0]) for p, form in zip(self.parameters, self._forms, strict=True)}

    def _current_flags(self) -> list[bool]:
        return list(map(backend().autograd.requires_grad, self.parameters))

    def _current_members(self) -> list[object]:
        """Every step pays for this, so it leaves the loops to C."""
        modules, layers = backend().modules, self.layers
        tables = [*map(modules.children, layers), *map(walking.real_parameter_table, layers)]
        filled = list(filter(None, tables))
        found: list[object] = [*map(type, layers), *map(bool, tables)]
        found += chain(*filled, *map(_values, filled))
        if not self._of_tensors:
            tensors = backend().tensors
            found = [sys.intern(tensors.dtype(x)) if tensors.is_tensor(x) else x for x in found]  # type: ignore[arg-type]
        # By name only, since a layer may replace a buffer in each step.
        for layer in compress(layers, map(modules.buffers, layers)):
            for key, buffer in modules.buffers(layer).items():
                if buffer is not None and modules.is_persistent(layer, key):
                    found.append(key)
        return found
