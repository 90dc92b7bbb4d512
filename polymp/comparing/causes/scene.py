"""The step in which two runs first differ, and the tests that several explanations share."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from polymp.comparing import views
from polymp.comparing.pairing.model import Match, Pairing
from polymp.comparing.result import contrast
from polymp.comparing.sketch import norm_of
from polymp.comparing.trace import Layer, Record
from polymp.interfaces.types import Array

_EXPLAINED = 0.02
"""An explanation may leave this share of a difference unexplained."""


@dataclass(frozen=True)
class Scene:
    pairing: Pairing
    records: tuple[Record, Record]

    @property
    def runs(self) -> tuple[str, str]:
        return self.pairing.runs

    def layers(self, match: Match) -> tuple[Layer, Layer]:
        first, second = self.pairing.outlines
        return first.layer(match.expected.module), second.layer(match.actual.module)

    def contrast(self, first: object, second: object) -> str:
        return contrast(self.runs, first, second)

    def times(self, factor: float) -> str:
        digits = 4 + max(-math.floor(math.log10(abs(factor - 1) or 1)) - 1, 0)
        return f"{factor:.{digits}g} times as large in {self.runs[1]} as in {self.runs[0]}"

    def plain_facts(self, match: Match) -> Iterator[str]:
        """Yield what rules out a finer explanation: another size, or values that are not finite."""
        first, second = match.expected, match.actual
        if first.sketch.count != second.sketch.count and first.shape != second.shape:
            shapes = (list(each.shape or [each.sketch.count]) for each in (first, second))
            yield f"its shape is {self.contrast(*shapes)}."
        for run, item in zip(self.runs, (first, second), strict=True):
            if not math.isfinite(item.sketch.squares):
                yield f"it has infinities or NaNs in {run}."


def multiple(difference: Array, term: Array) -> float | None:
    """Return c if `difference` is c times `term`. Both are a sketch's sums, or its samples."""
    if not 0 < norm_of(term) < math.inf:
        return None
    factor = float(difference @ term / (term @ term))
    return (
        factor if norm_of(difference - factor * term) < _EXPLAINED * norm_of(difference) else None
    )


def constant_factor(match: Match) -> float | None:
    """Return c if the other run's tensor is c times the reference's."""
    first, second = match.expected.sketch, match.actual.sketch
    excess = multiple(second.sums - first.sums, first.sums) if first.count > 1 else None
    return None if excess is None else 1 + excess


def is_transposed(match: Match) -> bool:
    turned = match.expected.seen_as(views.TRANSPOSED)
    if turned is None:
        shapes = match.expected.shape or (), match.actual.shape or ()
        return is_rearranged(match) and shapes[0] != shapes[1] == shapes[0][::-1]
    return turned.sketch.error(match.actual.sketch) < _EXPLAINED * match.error()


def is_rearranged(match: Match) -> bool:
    """Whether the tensors differ widely although their norms are equal."""
    first, second = match.expected.sketch, match.actual.sketch
    return first.error(second) > 0.1 and first.error(second, by_size=True) < 1e-6
