"""The suite's results by interface."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

INTERFACES = (
    "precision", "scaling", "all_reduce", "parallel_linear", "operator", "layer", "collectives",
    "trainer", "checkpoint", "porting", "recording", "capability",
)  # fmt: skip
_OUTCOMES = ("passed", "failed", "skipped")


def interface_of(test: str) -> str:
    return next(name for name in INTERFACES if test.startswith(f"test_{name}"))


def table(reports: Iterable[Any]) -> list[str]:
    """From pytest's reports."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    gaps: Counter[str] = Counter()
    for report in reports:
        for row in (report.interface, "all"):
            counts[row][report.outcome] += 1
        if report.skipped:
            gaps[report.longrepr[2].removeprefix("Skipped: ")] += 1
    lines = [f"{'interface':18}{'passed':>8}{'failed':>8}{'gaps':>8}"]
    for name in (*INTERFACES, "all"):
        if name in counts:
            lines.append(f"{name:18}" + "".join(f"{counts[name][each]:8}" for each in _OUTCOMES))
    return lines + [f"gap ({count}): {reason}" for reason, count in gaps.items()]
