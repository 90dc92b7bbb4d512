"""How far two runs may differ through rounding alone.

Rounding errors start small and grow as they pass through layers and steps, while a fault is a jump.
So a tensor may be several times as far off as anything it was computed from, between two bounds.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

JUMP = 10
"""How many times the worst error upstream of it a tensor's own error may be."""
SUMMED_JUMP = 100
"""The same for a weight's gradient, a sum over the batch whose terms may largely cancel."""
DRIFT = 10
"""How many times the drift of a bias before a norm a tensor between the two may be off."""


@dataclass(frozen=True)
class Tolerances:
    """The relative errors that one precision allows.

    `forward` and `backward` are the least tolerances for outputs and gradients, and `ceiling` is
    the most that errors upstream can raise them to.
    """

    forward: float
    backward: float
    update: float
    """The tolerance relative to the update itself, which is wide because Adam turns the rounding
    of a gradient near zero into a full step."""
    weight_norm: float
    """The tolerance for a weight's norm, in which rounding cancels but a wrong decay does not."""
    ceiling: float
    element_update: float | None = None
    """The least tolerance for the update of single elements whose gradients agree. In half
    precision, no gradients agree well enough."""

    def after(self, floor: float, upstream: float, jump: float) -> float:
        """Return the tolerance for a tensor whose inputs are already off by `upstream`."""
        return min(max(floor, jump * upstream), self.ceiling)

    def of_update(self, gradient_error: float, count: int) -> float:
        """Return the tolerance for the update of a weight of `count` elements.

        It leaves room for the steps of the elements whose sign the gradient's error may flip.
        """
        two_flips = 3 / math.sqrt(count) if count >= 64 else 0.0  # unlikely among fewer
        return min(max(self.update, 20 * math.sqrt(gradient_error), two_flips), 2.0)


EXACT = 1e-6
"""The tolerance for data and initial weights."""
GROSS = 1e-2
"""An error past which two tensors in float32 are different things, not one thing rounded twice."""

# From the finest to the coarsest.
BY_PRECISION = {
    "fp32": Tolerances(3e-6, 1e-4, 0.05, 2e-6, 1e-2, 3e-4),
    "fp16": Tolerances(3e-3, 2e-2, 0.5, 1e-4, 0.2),
    "bf16": Tolerances(2e-2, 1e-1, 1.0, 3e-4, 0.5),
    "fp8": Tolerances(0.15, 0.5, 1.5, 1e-3, 1.0),
}


def for_precisions(*precisions: object) -> Tolerances:
    """Return the tolerances of the coarsest of these precisions."""
    used = [limits for name, limits in BY_PRECISION.items() if name in precisions]
    return used[-1] if used else BY_PRECISION["fp32"]
