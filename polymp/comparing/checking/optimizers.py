"""Checking that two runs' optimizers have the same settings."""

from __future__ import annotations

from collections.abc import Iterator

from polymp.comparing.pairing.weights import WeightPair
from polymp.comparing.result import contrast
from polymp.comparing.trace import ALGORITHM, RATE, Record, Settings

_DIGITS = 1e-5
"""Frameworks compute one schedule by different formulas, and some in float32."""


class SettingsChecker:
    """Compares the recorded settings step by step."""

    def __init__(self, runs: tuple[str, str]) -> None:
        self._runs = runs
        self._highest_rate = 0.0
        self.unknown: dict[str, None] = {}
        """The runs that have not recorded all settings of a weight that trains."""

    def difference(self, pair: WeightPair, records: tuple[Record, Record]) -> str:
        """Say how a weight's settings differ in a step, or return an empty text."""
        both = [r.optimizer.get(w.name, {}) for w, r in zip(pair.sides, records, strict=True)]
        for run, weight, settings in zip(self._runs, pair.sides, both, strict=True):
            if weight.gradient and ALGORITHM not in settings:
                self.unknown[run] = None
        found = "; ".join(self._differences(*both))
        return found and f"{found}."

    def _differences(self, first: Settings, second: Settings) -> Iterator[str]:
        for name in filter(second.__contains__, first):
            ours, theirs = first[name], second[name]
            if isinstance(ours, str) or isinstance(theirs, str):
                differs = ours != theirs
            else:
                scale = max(abs(ours), abs(theirs))
                if name == RATE:  # near the end of a schedule, its own size is all rounding
                    self._highest_rate = max(self._highest_rate, scale)
                    scale += self._highest_rate / 100
                differs = abs(ours - theirs) > _DIGITS * scale
            if differs:
                yield f"a different {name}: {contrast(self._runs, ours, theirs)}"
