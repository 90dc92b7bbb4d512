"""Putting a model's buffers back as they were."""

from __future__ import annotations

from collections.abc import Iterable

from polymp.interfaces.modules import Table
from polymp.interfaces.types import Module, Tensor
from polymp.native import walking
from polymp.native.arrays import numel
from polymp.registry import backend


class SavedBuffers:
    """A copy of the layers' buffers, such as BatchNorm's statistics."""

    def __init__(self, layers: Iterable[Module]) -> None:
        modules, tensors = backend().modules, backend().tensors
        self._places: list[tuple[Module, Table, str, Tensor | None]] = []
        for layer in layers:
            if buffers := modules.buffers(layer):
                self._places += [(layer, buffers, *item) for item in buffers.items()]
            for key in modules.statistic_names:
                if key in (parameters := walking.real_parameter_table(layer)):
                    self._places.append((layer, parameters, key, parameters[key]))
        self._values = {
            id(buffer): (buffer, tensors.clone(buffer))
            for *_, buffer in self._places
            if buffer is not None and _has_values(buffer)
        }
        self._attributes = {id(layer): dict(vars(layer)) for layer, *_ in self._places}

    def replaced(self) -> list[str]:
        """The keys under which a layer now has another tensor."""
        return [key for _, table, key, original in self._places if table.get(key) is not original]

    def restore(self) -> None:
        """Write the values back in place, since compiled code may hold the buffers' addresses."""
        tensors = backend().tensors
        for buffer, values in self._values.values():
            if tuple(buffer.shape) == tuple(values.shape):
                tensors.copy_(buffer, values)
            else:
                tensors.set_storage_(buffer, values)
        for layer, table, key, original in self._places:
            if table.get(key) is not original:
                table[key] = original
                self._restore_numbers(layer)

    def _restore_numbers(self, layer: Module) -> None:
        """A layer that replaces a cached buffer also notes its length, and the two must agree."""
        for name, value in self._attributes[id(layer)].items():
            if value is None or isinstance(value, (int, float)):
                vars(layer)[name] = value


def _has_values(buffer: Tensor) -> bool:
    tensors = backend().tensors
    return tensors.is_allocated(buffer) and tensors.is_dense(buffer) and numel(buffer) > 0
