"""Flips: rounding that puts a ReLU's input on the other side of zero.

A flip changes one element of a gradient wholly. Among a million activations it happens in most
steps, and from then on two right runs drift apart. A gradient that only looks flipped is a
difference. Tolerances widen only if the forward pass has recorded the changed sign.
"""

from __future__ import annotations

import math

import numpy as np

from polymp.comparing.pairing.model import Match
from polymp.comparing.sketch import SAMPLES
from polymp.comparing.tolerances import GROSS

CEILING = 0.5
"""The most that tolerances rise to after a flip."""
CAUSE = (
    "rounding, since only a few elements differ, as when two values tie in max pooling or a ReLU's "
    "input falls on the other side of zero. If so, smaller inputs or another seed avoid it."
)

_LARGEST_ELEMENT = 10  # times the root mean square


def has_changed_sign(output: Match) -> bool:
    """Whether two outputs, which agree, have a different number of positive elements."""
    first, second = output.expected, output.actual
    is_counted = first.positives and second.positives and first.sketch.count == second.sketch.count
    return bool(is_counted and first.positives != second.positives)


def differs_in_few_elements(gradient: Match, tolerance: float) -> bool:
    """Whether a gradient that came through a ReLU differs by a few elements, and else agrees."""
    first, second = gradient.expected.sketch, gradient.actual.sketch
    if gradient.by_size or first.zeros < first.count / 10:
        return False
    few_elements = _LARGEST_ELEMENT / math.sqrt(max(first.count - first.zeros, 1))
    agreeing = np.sum(abs(first.samples - second.samples) <= tolerance * first.rms)
    return bool(
        gradient.error() <= min(max(few_elements, GROSS), 10 * GROSS)
        and abs(first.zeros - second.zeros) <= 4 + tolerance * first.count
        and agreeing >= SAMPLES - 1
    )
