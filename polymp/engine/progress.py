"""How far a run has come."""

from __future__ import annotations

from dataclasses import dataclass

from polymp.errors import NonFiniteError
from polymp.precision.loss_scale import LossScaler

# As many skips in a row as the default loss scale needs to fall to 1.
_SKIPS_ALLOWED = 16


@dataclass
class Progress:
    """The counters that a checkpoint keeps. `updates` leaves out the skipped steps."""

    step: int = 0
    updates: int = 0
    skips_in_a_row: int = 0

    def advance(self, updated: bool, scaler: LossScaler | None) -> None:
        """Count a step, adjust the loss scale, and give up on a run that only skips."""
        self.step += 1
        self.updates += updated
        self.skips_in_a_row = 0 if updated else self.skips_in_a_row + 1
        if scaler:
            scaler.update(updated)
        elif self.skips_in_a_row > _SKIPS_ALLOWED:
            raise NonFiniteError(
                f"The last {self.skips_in_a_row} steps were skipped: the loss itself is not "
                "finite, or its gradient is not. Check the data and the learning rate."
            )
