"""A graph's optimizer state, on its way to another engine."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from polymp.interfaces.types import Array, Tensor


@dataclass(frozen=True)
class WeightState:
    tensor: Tensor
    """Held so that no other tensor can get its `id`."""
    updates: int
    moments: dict[str, Array]
    """By name, each flat and whole."""


class Handover:
    """A `CheckpointSource` in memory. It has no weights, since the model holds them."""

    def __init__(self, updates: int, states: list[WeightState]) -> None:
        self.updates = updates
        self._states = {id(state.tensor): state for state in states}

    def has(self, tensor: Tensor, role: str = "weight") -> bool:
        return id(tensor) in self._states and role in self._states[id(tensor)].moments

    def updates_of(self, tensor: Tensor) -> int:
        return self._states[id(tensor)].updates if id(tensor) in self._states else 0

    def read(self, tensor: Tensor, role: str, start: int, length: int) -> Array:
        """What lies past the end is padding. A moment that was never kept is 0."""
        values = self._states[id(tensor)].moments.get(role, np.zeros(0, np.float32))
        part = values[start : start + length]
        return np.pad(part, (0, length - len(part)))
