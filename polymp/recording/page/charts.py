"""The page's charts, as SVG.

Places are percentages of the plot's width and height. A chart therefore fills any width, while its
text and marks keep their size.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from polymp.recording.page.markup import Html, element, joined
from polymp.recording.page.tables import Row, outcome, phases_of
from polymp.recording.result import Check, Comparison, Phase
from polymp.recording.trace import Trace

_MOST_POINTS = 1000  # of one curve
_SMALLEST = -12  # the exponent below which errors are all drawn at one height
_PHASES = get_args(Phase)
_COLOURS = 5  # that the style sheet has for runs

Point = tuple[float, float]


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    ticks: Mapping[float, str]

    def percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


@dataclass(frozen=True)
class _Plot:
    x: _Axis
    y: _Axis

    def line(self, pieces: Iterable[Sequence[Point]], style: str) -> Html:
        """Draw a line in pieces. Each first point is doubled, so that a lone one shows as a dot."""
        path = "".join(
            "M" + " ".join(f"{self.x.percent(x)},{self._down(y)}" for x, y in [piece[0], *piece])
            for piece in pieces
        )
        stretched = {"viewBox": "0 0 100 100", "preserveAspectRatio": "none"}
        return element("svg", element("path", d=path, class_=style), **stretched)

    def dot(self, point: Point, style: str, title: str) -> Html:
        x, y = f"{self.x.percent(point[0])}%", f"{self._down(point[1])}%"
        radius = {"first": 6, "failed": 3.5}.get(style, 2.5)
        return element("circle", element("title", title), cx=x, cy=y, r=radius, class_=style)

    def figure(self, caption: str, x_label: str, shapes: Iterable[Html], style: str) -> Html:
        frame = [element("text", x_label, x="50%", y="100%", dy=34, text_anchor="middle")]
        for value, label in self.y.ticks.items():
            y = f"{self._down(value)}%"
            frame.append(element("line", x1=0, x2="100%", y1=y, y2=y))
            frame.append(element("text", label, x=-8, y=y, dy=4, text_anchor="end"))
        for value, label in self.x.ticks.items():
            x = f"{self.x.percent(value)}%"
            frame.append(element("text", label, x=x, y="100%", dy=18, text_anchor="middle"))
        chart = element("svg", *frame, *shapes, role="img", aria_label=f"{caption}, by {x_label}")
        return element("figure", element("figcaption", caption), chart, class_=style)

    def _down(self, value: float) -> float:
        return round(100 - self.y.percent(value), 2)


def losses(traces: Sequence[Trace], first_step: int | None) -> Html:
    """Draw every run's loss, in one chart for each model, and mark the first difference's step."""
    models = sorted({record.model for trace in traces for record in trace.records if record.step})
    figures = []
    for model in models:
        curves = [
            [(r.step, r.loss) for r in trace.records if r.step and r.model == model]
            for trace in traces
        ]
        figures.append(_loss_chart(curves, first_step, f"Model {model}" * (len(models) > 1)))
    keys = [_key(f"run{n % _COLOURS}", trace.name) for n, trace in enumerate(traces)]
    if first_step:
        keys.append(_key("marker", "step of the first difference"))
    return joined(element("p", *keys, class_="legend"), *figures)


def errors(comparison: Comparison, rows: Sequence[Row]) -> Html:
    """Draw each layer's error against its tolerance, in one chart for each phase."""
    first = comparison.first_difference
    # Equal starting weights would only be a row of zeros.
    phases = [
        phase
        for phase in phases_of(rows)
        if phase != "initial weights" or (first and first.phase == phase)
    ]
    if not phases:
        return element("p", "No layer was compared.")
    span = f"up to step {max(first.step, 1)}" if first else "of all steps"
    keys = [_key("passed", "within tolerance"), _key("tolerance", "tolerance")]
    if first:
        keys += [_key("failed", "past it"), _key("first", "first difference")]
    return joined(
        element("p", f"Each layer's worst relative error {span}. A dot leads to its row below."),
        element("p", *keys, class_="legend"),
        *(_error_chart(comparison, rows, phase) for phase in phases),
    )


def _key(style: str, label: str) -> Html:
    return element("span", element("i", class_=style), label)


def _loss_chart(curves: Sequence[Sequence[Point]], first_step: int | None, caption: str) -> Html:
    points = [point for curve in curves for point in curve]
    finite = [loss for _, loss in points if math.isfinite(loss)]
    if not finite:
        return element("p", "No loss is finite.")
    steps = [step for step, _ in points]
    plot = _Plot(_counting_axis(min(steps), max(steps)), _linear_axis(min(finite), max(finite)))
    shapes = []
    if first_step and min(steps) <= first_step <= max(steps):
        shapes.append(plot.line([[(first_step, plot.y.low), (first_step, plot.y.high)]], "marker"))
    for number, curve in enumerate(curves):
        stride, pieces = len(curve) // _MOST_POINTS + 1, []
        for is_finite, group in itertools.groupby(curve, lambda point: math.isfinite(point[1])):
            piece = list(group)
            if is_finite:
                pieces.append([*piece[:-1:stride], piece[-1]])
            else:
                title = f"step {piece[0][0]}: the loss is not finite"
                shapes.append(plot.dot((piece[0][0], plot.y.high), "failed", title))
        shapes.append(plot.line(pieces, f"run{number % _COLOURS}"))
    remark = "A red dot marks a loss that is not finite" * (len(finite) < len(points))
    return plot.figure(". ".join(filter(None, [caption, remark])), "step", shapes, "loss")


def _error_chart(comparison: Comparison, rows: Sequence[Row], phase: Phase) -> Html:
    checked = [(row, row.checks[phase]) for row in rows if phase in row.checks]
    axis = _logarithmic_axis([check for _, check in checked])
    plot, first = _Plot(_counting_axis(1, len(rows)), axis), comparison.first_difference

    def height(value: float) -> float:
        if not math.isfinite(value):
            return axis.high
        return max(math.log10(value), _SMALLEST) if value else axis.low

    edges = itertools.pairwise(
        [*(row.number - 0.5 for row, _ in checked), checked[-1][0].number + 0.5]
    )
    stairs = [
        (x, height(check.tolerance))
        for (_, check), both in zip(checked, edges, strict=True)
        for x in both
    ]
    dots = [
        element(
            "a",
            plot.dot(
                (row.number, height(check.error)),
                outcome(check, first),
                check.describe(comparison.runs),
            ),
            href=f"#{row.anchor}",
            tabindex=-1,  # the table has the same, in a form that suits a keyboard
        )
        for row, check in sorted(checked, key=lambda each: each[1] is first)  # that one on top
    ]
    shapes = [plot.line([stairs], "tolerance"), *dots]
    is_later = first is not None and _PHASES.index(phase) > _PHASES.index(first.phase)
    caption = phase.capitalize() + " (includes effects of the first difference)" * is_later
    return plot.figure(caption, "layer", shapes, "errors")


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
