"""What the page's charts and tables show.

Places are percentages of the plot's width and height. A chart therefore fills any width, while its
text and marks keep their size.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from polymp.comparing.result import Check, Comparison, LayerPair, Phase
from polymp.comparing.trace import Trace

_MOST_POINTS = 1000  # of one curve
_SMALLEST = -12  # the exponent below which errors are all drawn at one height
_PHASES = get_args(Phase)
_COLOURS = 5  # that the style sheet has for runs

Point = tuple[float, float]


class Row(NamedTuple):
    """A pair of layers, with its worst check in each phase. The charts link to its `anchor`."""

    number: int
    anchor: str
    pair: LayerPair
    checks: Mapping[Phase, Check]


class Dot(NamedTuple):
    x: float
    y: float
    style: str
    title: str
    row: str | None = None


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    ticks: Mapping[float, str]

    def percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


@dataclass(frozen=True)
class Plot:
    caption: str
    x: _Axis
    y: _Axis
    lines: dict[str, list[list[Point]]] = field(default_factory=dict)
    """The unbroken pieces of line in each style."""
    dots: list[Dot] = field(default_factory=list)

    def path(self, pieces: list[list[Point]]) -> str:
        """Each piece's first point is doubled, so that a lone one shows as a dot."""
        return "".join(
            "M" + " ".join(f"{self.x.percent(x)},{self.down(y)}" for x, y in [piece[0], *piece])
            for piece in pieces
        )

    def down(self, value: float) -> float:
        return round(100 - self.y.percent(value), 2)


def rows_of(comparison: Comparison, anchor: str) -> list[Row]:
    pairs = enumerate(comparison.worst_by_pair().items(), 1)
    return [Row(number, f"{anchor}-layer{number}", *both) for number, both in pairs]


def phases_of(rows: Sequence[Row]) -> list[Phase]:
    """List the phases in which any of the layers was checked. The data belongs to no layer."""
    checked = {phase for row in rows for phase in row.checks} - {"data"}
    return [phase for phase in _PHASES if phase in checked]


def outcome(check: Check, first: Check | None) -> str:
    """Return the style of a check."""
    return "first" if check is first else "failed" if check.failed else "passed"


def colour(run: int) -> str:
    return f"run{run % _COLOURS}"


def losses(traces: Sequence[Trace], first_step: int | None) -> Iterator[Plot | None]:
    """Plot every run's loss, for each model that has a finite one."""
    models = sorted({record.model for trace in traces for record in trace.records if record.step})
    for model in models:
        curves = [
            [(r.step, r.loss) for r in trace.records if r.step and r.model == model]
            for trace in traces
        ]
        yield _loss_plot(curves, first_step, f"Model {model}" * (len(models) > 1))


def errors(comparison: Comparison, rows: Sequence[Row]) -> list[Plot]:
    """Plot each layer's error against its tolerance, for each phase."""
    first = comparison.first_difference
    return [
        _error_plot(comparison, rows, phase)
        for phase in phases_of(rows)
        if phase != "initial weights" or (first and first.phase == phase)  # or it is all zeros
    ]


def _loss_plot(curves: Sequence[Sequence[Point]], marked: int | None, caption: str) -> Plot | None:
    points = [point for curve in curves for point in curve]
    if not (finite := [loss for _, loss in points if math.isfinite(loss)]):
        return None
    first, last = min(step for step, _ in points), max(step for step, _ in points)
    remark = "A red dot marks a loss that is not finite" * (len(finite) < len(points))
    caption = ". ".join(filter(None, [caption, remark]))
    plot = Plot(caption, _counting_axis(first, last), _linear_axis(min(finite), max(finite)))
    if marked and first <= marked <= last:
        plot.lines["marker"] = [[(marked, plot.y.low), (marked, plot.y.high)]]
    for run, curve in enumerate(curves):
        stride = len(curve) // _MOST_POINTS + 1
        for is_finite, group in itertools.groupby(curve, lambda point: math.isfinite(point[1])):
            piece = list(group)
            if is_finite:
                plot.lines.setdefault(colour(run), []).append([*piece[:-1:stride], piece[-1]])
            else:
                title = f"step {piece[0][0]}: the loss is not finite"
                plot.dots.append(Dot(piece[0][0], plot.y.high, "failed", title))
    return plot


def _error_plot(comparison: Comparison, rows: Sequence[Row], phase: Phase) -> Plot:
    checked = [(row, row.checks[phase]) for row in rows if phase in row.checks]
    axis, first = _logarithmic_axis([check for _, check in checked]), comparison.first_difference

    def height(value: float) -> float:
        if not math.isfinite(value):
            return axis.high
        return max(math.log10(value), _SMALLEST) if value else axis.low

    edges = [*(row.number - 0.5 for row, _ in checked), checked[-1][0].number + 0.5]
    stairs = [
        (x, height(check.tolerance))
        for (_, check), both in zip(checked, itertools.pairwise(edges), strict=True)
        for x in both
    ]
    dots = [
        Dot(
            row.number,
            height(check.error),
            outcome(check, first),
            check.describe(comparison.runs),
            row.anchor,
        )
        for row, check in sorted(checked, key=lambda each: each[1] is first)  # that one on top
    ]
    caption = phase.capitalize()
    return Plot(caption, _counting_axis(1, len(rows)), axis, {"tolerance": [stairs]}, dots)


def _round_step(least: float) -> float:
    """Return the smallest of 1, 2 or 5 times a power of ten that is at least `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def _counting_axis(first: float, last: float) -> _Axis:
    step = int(_round_step(max((last - first) / 7, 1)))
    ticks = range(math.ceil(first / step) * step, int(last) + 1, step)
    return _Axis(first - 0.5, last + 0.5, {tick: str(tick) for tick in ticks})


def _linear_axis(low: float, high: float) -> _Axis:
    # A range that is tiny beside its values would need more digits than the margin has room for.
    step = _round_step(max(high / 5 - low / 5, abs(high) / 1e4, 1e-30))
    first = math.floor(low / step)
    ticks = [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)]
    return _Axis(ticks[0], ticks[-1], {tick: f"{tick:.5g}" for tick in ticks})


def _logarithmic_axis(checks: Sequence[Check]) -> _Axis:
    """Return an axis of exponents. Zero gets a line below them, and infinity and NaN one above."""
    values = [value for check in checks for value in (check.error, check.tolerance)]
    exponents = [max(math.log10(v), _SMALLEST) for v in values if 0 < v < math.inf] or [0]
    low, high = math.floor(min(exponents)), math.floor(max(exponents)) + 1
    step = math.ceil((high - low) / 5)
    ticks: dict[float, str] = {n: f"1e{n}" for n in range(low, high + step, step)}
    if 0 in values:
        ticks[low - step] = "0"
    if not all(map(math.isfinite, values)):
        ticks[max(ticks) + step] = "\N{INFINITY}, NaN"
    return _Axis(min(ticks), max(ticks), ticks)
