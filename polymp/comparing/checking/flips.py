"""Telling a fault from a flip: rounding that puts a ReLU's input on the other side of zero.

A flip, or its like in max pooling, changes one element of a gradient wholly. Among a million
activations it happens in most steps, and from then on two right runs drift apart. Tolerances must
then follow that drift, and would hide a wrong optimizer. So a flip is excused only if each run's
optimizer can be worked out from that run alone, and the two are then compared directly.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np

from polymp.comparing.checking import optimizer_fit
from polymp.comparing.checking.optimizer_fit import Fit
from polymp.comparing.pairing.model import Match, Pairing
from polymp.comparing.pairing.weights import WeightPair
from polymp.comparing.sketch import SAMPLES
from polymp.comparing.tolerances import GROSS

CEILING = 0.5
"""The most that tolerances rise to after a flip."""
UNEXCUSED = (
    "rounding, and no fault: only a few elements differ, as when a ReLU's input falls on the other "
    "side of zero. The runs drift apart from here. Compare with smaller inputs or another seed."
)

_FEWEST_ELEMENTS = 10_000  # among fewer, a flip is less likely than a fault
_LARGEST_ELEMENT = 10  # times the root mean square


def is_flip(gradient: Match, tolerance: float) -> bool:
    """Whether a gradient that came through a ReLU differs by a few elements, and else agrees."""
    first, second = gradient.expected.sketch, gradient.actual.sketch
    if gradient.by_size or first.count < _FEWEST_ELEMENTS or first.zeros < first.count / 10:
        return False
    few_elements = _LARGEST_ELEMENT / math.sqrt(max(first.count - first.zeros, 1))
    agreeing = np.sum(abs(first.samples - second.samples) <= tolerance * first.rms)
    return bool(
        gradient.error() <= min(max(few_elements, GROSS), 10 * GROSS)
        and abs(first.zeros - second.zeros) <= 4 + tolerance * first.count
        and agreeing >= SAMPLES - 1
    )


class OptimizerAudit:
    """Compares the optimizers that fit a few weights: the first and last matrix, and vector."""

    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing

    @property
    def is_possible(self) -> bool:
        return bool(self._fits)

    def differences(self, step: int) -> Iterator[tuple[WeightPair, str]]:
        for pair, (first, second) in self._fits.items():
            is_recorded = step <= min(len(first.rates), len(second.rates))
            if is_recorded and (
                text := optimizer_fit.difference(self._pairing.runs, first, second, step)
            ):
                yield pair, text

    @functools.cached_property
    def _fits(self) -> dict[WeightPair, tuple[Fit, Fit]]:
        """It is empty unless all of the chosen weights fit some optimizer."""
        by_rank: dict[bool, list[WeightPair]] = {}
        for pair in self._pairing.weights:
            weight, gradient = pair.sides[0], pair.sides[0].gradient
            if gradient and np.count_nonzero(gradient.sketch.samples) > SAMPLES / 2:
                by_rank.setdefault(len(weight.initial.shape or ()) > 1, []).append(pair)
        found = {}
        for pair in dict.fromkeys(pairs[end] for pairs in by_rank.values() for end in (0, -1)):
            first, second = (optimizer_fit.fit(*optimizer_fit.history(w)) for w in pair.sides)
            if not (first and second):
                return {}
            found[pair] = first, second
        return found
