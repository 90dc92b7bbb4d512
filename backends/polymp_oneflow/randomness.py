"""Random state that can be saved and restored, which OneFlow's `set_state` fails to do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import oneflow as flow

from polymp_oneflow import private


@dataclass(frozen=True)
class State:
    """A point in the random streams, held as a seed and two counters."""

    seed: int
    masks: int = 0
    """How many dropout masks were drawn. Each has a generator of its own."""
    epoch: int = 0
    """How often the default generator was reseeded. Only reseeding can repeat its numbers."""


class Randomness:
    """OneFlow's random state. Saving it reseeds the default generator, as restoring it does."""

    def __init__(self) -> None:
        self.device = "cpu"
        self._state = State(seed=0)
        self._as_seeded: bytes | None = None
        """The default generator's state after its last seeding, once `mark` has been called."""
        self._draws = 0

    def seed(self, seed: int) -> None:
        self._reseed(flow.manual_seed, seed)
        self._state = State(seed)

    def save(self) -> State:
        self.restore(replace(self._state, epoch=self._state.epoch + 1))
        return self._state

    def restore(self, state: State) -> None:
        self._state = state
        generator = private.default_generator(self.device)
        self._reseed(generator.manual_seed, _derived_seed(state.seed, 0, state.epoch))

    def mark(self) -> int:
        """Count the reseedings that followed a draw. Only the first draw shows in the state."""
        if self._default_state() != self._as_seeded:
            self._as_seeded = self._as_seeded or b"unknown"
            self.save()
        return self._draws

    def next_mask_seed(self) -> int:
        self._state = replace(self._state, masks=self._state.masks + 1)
        return _derived_seed(self._state.seed, 1, self._state.masks)

    def _reseed(self, manual_seed: Callable[[int], object], seed: int) -> None:
        private.synchronize()  # operators that are still queued draw from the generator
        self._draws += bool(self._as_seeded) and self._default_state() != self._as_seeded
        manual_seed(seed)
        self._as_seeded = self._as_seeded and self._default_state()

    def _default_state(self) -> bytes:
        private.synchronize()
        return private.default_generator(self.device).get_state().numpy().tobytes()


def _derived_seed(*key: int) -> int:
    return int(np.random.SeedSequence(key).generate_state(1)[0])
