"""Checking what the optimizer did to a weight."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from polymp.comparing.sketch import Sketch
from polymp.comparing.tolerances import EXACT, JUMP, Tolerances
from polymp.interfaces.types import Array

_CHANCE_DEVIATIONS = 5
_BIAS_CORRECTION = 1e-4
"""How far all of Adam's steps may be off alike, where 1 - beta2 is computed in float32."""
_MOST_EXCESS = 3.0
"""By how many times its size one run's update may ever exceed the other's."""
_FLIPPED = 0.3
"""The share of an update that one ReLU's flip may change, which only a gradient would show."""
_ROUNDING = 2**-23
"""The spacing of float32 numbers, relative to their size."""


class Measure(NamedTuple):
    what: str
    error: float
    tolerance: float


class History:
    """A paired weight's values in both runs from step to step, and the gradients between them."""

    def __init__(self, initial: tuple[Sketch, Sketch]) -> None:
        self.values = [initial]
        self.gradients: list[tuple[Sketch, Sketch]] = []
        self.gradient_error = 0.0
        """That of the latest gradient."""
        self.is_noise = False
        """Whether a gradient was only rounding, as that of a bias before a norm is."""
        self._usual_move = self._worst_share = 0.0

    def moves(self) -> tuple[float, float]:
        """Return the norm of the weight's latest change in each run."""
        before, now = self.values[-2:]
        return now[0].distance(before[0]), now[1].distance(before[1])

    def rough_update(self, limits: Tolerances) -> Measure:
        """Check the latest change without its gradient, against those of the earlier steps."""
        before, now = self.values[-2:]
        changes = [new + old.scaled(-1) for new, old in zip(now, before, strict=True)]
        # One weight's change may pass through zero, so its usual size counts too.
        move = max(self.moves())
        self._usual_move = max(move, 0.9 * self._usual_move)
        rounding = EXACT * max(now[0].norm, now[1].norm)
        apart = max(changes[0].distance(changes[1]) - rounding, 0.0)
        share = apart / (self._usual_move or 1.0)
        tolerance = max(_FLIPPED, limits.update, JUMP * self._worst_share, self._noisy_share())
        self._worst_share = max(self._worst_share, share)
        return Measure("update", share, tolerance)

    def whole_update(self, limits: Tolerances) -> Iterator[Measure]:
        """Check the weight's latest change, and then the change of its norm."""
        before, now = self.values[-2:]
        size = max(now[0].norm, now[1].norm) or 1.0
        changes = [new + old.scaled(-1) for new, old in zip(now, before, strict=True)]
        error = changes[0].distance(changes[1]) / size
        share = max(limits.of_update(self.gradient_error, now[0].count), self._noisy_share())
        moved = now[0].distance(before[0]) / size
        tolerance = share * moved + EXACT
        yield Measure("update", error, tolerance)
        growth = [new.norm - old.norm for new, old in zip(now, before, strict=True)]
        by_chance = _CHANCE_DEVIATIONS * error / math.sqrt(max(now[0].count, 1))
        # A weight that is mostly made of its updates has their errors in its norm as well.
        inherited = tolerance * now[0].error(now[1]) + error * moved
        inherited += _BIAS_CORRECTION * abs(growth[0]) / size
        allowed = limits.weight_norm + by_chance + inherited
        yield Measure("norm", abs(growth[0] - growth[1]) / size, allowed)

    def sampled_update(self, limits: Tolerances) -> Iterator[Measure]:
        """Check the latest change of single elements, each against the error of its own gradients.

        Adam turns the rounding of a gradient near zero into a full step, so the whole update needs
        a wide tolerance. A typical element has no such excuse, and shows a wrong beta or epsilon.
        """
        if limits.element_update is None or len(self.gradients) < len(self.values) - 1:
            return
        values = samples(self.values)
        updates = np.diff(values, axis=0)
        scale = abs(updates).max(axis=(0, 1))
        if not (np.isfinite(values).all() and (moved := scale > 0).any()):
            return
        errors = abs(updates[-1, 0] - updates[-1, 1])[moved] / scale[moved]
        rounding = 4 * _ROUNDING * abs(values[-2:]).max(axis=(0, 1))[moved] / scale[moved]
        inherited = JUMP * (self._element_errors()[moved] + self.gradient_error)
        allowed = limits.element_update + rounding + inherited
        typical = np.argsort(errors / allowed)[(len(errors) - 1) // 2]
        yield Measure("update", float(errors[typical]), float(allowed[typical]))

    def _element_errors(self) -> Array:
        """Return the relative error of each sampled element's gradients so far."""
        gradients = np.nan_to_num(samples(self.gradients), posinf=0, neginf=0)
        difference = np.linalg.norm(gradients[:, 0] - gradients[:, 1], axis=0)
        size = np.linalg.norm(gradients, axis=0).max(axis=0)
        return np.asarray(difference / np.where(size > 0, size, 1))

    def _noisy_share(self) -> float:
        """Return how much of an update may be noise, as the keys' third of a packed bias is."""
        return 2 * math.sqrt(np.mean(self._element_errors() > 0.1)) if self.gradients else 0.0


class UpdateSizes:
    """The size of the whole model's update, which stays alike in runs that have drifted apart."""

    def __init__(self) -> None:
        self._worst = 0.0

    def check(self, histories: Sequence[History], limits: Tolerances) -> Measure:
        moves = np.linalg.norm([(0.0, 0.0), *(each.moves() for each in histories)], axis=0)
        rounding = EXACT * math.hypot(*(each.values[-1][0].norm for each in histories))
        error = abs(moves[0] - moves[1]) / (min(moves) + rounding or 1.0)
        tolerance = min(max(limits.update, JUMP * self._worst), _MOST_EXCESS)
        self._worst = max(self._worst, error)
        return Measure("size of the update", float(error), float(tolerance))


def samples(history: list[tuple[Sketch, Sketch]]) -> Array:
    """Return the sampled elements, by step, run and element."""
    return np.array([[sketch.samples for sketch in both] for both in history])
