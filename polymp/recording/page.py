"""A comparison as one HTML page, without scripts and without anything to fetch."""

from __future__ import annotations

import html
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from polymp.recording import reports
from polymp.recording.comparison import Check, Comparison
from polymp.recording.trace import Trace

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem;
  color: #1c1e21; background: #fff }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .6rem; text-align: left }
thead th { border-bottom: 1px solid #999 }
.verdict { padding: .6rem .9rem; border-left: 5px solid #2e7d32; background: #edf7ee;
  overflow-wrap: anywhere }
.verdict.differs { border-color: #c62828; background: #fdeeee }
.scroll { overflow-x: auto }
.errors { font-size: 12px }
.errors td { text-align: center; border: 1px solid #fff; white-space: nowrap }
.errors tbody th { font-weight: normal; font-family: ui-monospace, monospace }
.errors .failed { background: #f6b3ae }
.errors .first { background: #c62828; color: #fff; font-weight: bold }
summary { cursor: pointer; font-weight: 600; margin: .6rem 0 }
svg { width: 100%; max-width: 760px; font-size: 12px }
"""
_COLOURS = ("#8ecae6", "#d55e00", "#222222", "#cc79a7", "#e69f00")
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _POINTS = 760, 280, 64, 240, 1000
_TITLES = {"forward": "Outputs", "backward": "Gradients", "optimizer": "Weights"}


def page(comparisons: Sequence[Comparison]) -> str:
    traces = [comparisons[0].reference, *(result.other for result in comparisons)]
    verdicts = (
        f'<p class="verdict{" differs" * bool(result.first_difference)}">'
        f"{_text(result.verdict)}</p>"
        for result in comparisons
    )
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>polymp compare</title><style>{_STYLE}</style><h1>polymp compare</h1>"
        f"{''.join(verdicts)}<h2>Loss</h2>{_loss_curves(traces)}"
        f"{''.join(map(_section, comparisons))}</html>\n"
    )


def _text(text: str) -> str:
    return html.escape(reports.printable(text))


def _row(tag: str, cells: Iterable[object]) -> str:
    return "<tr>" + "".join(f"<{tag}>{_text(str(cell))}</{tag}>" for cell in cells) + "</tr>"


def _section(comparison: Comparison) -> str:
    notes = "".join(f"<p>{_text(note)}</p>" for note in comparison.notes)
    rows = "".join(_row("td", row) for row in reports.summary(comparison))
    return (
        f"<h2>{_text(comparison.title)}</h2>{notes}"
        f'<div class="scroll"><table><thead>{_row("th", reports.COLUMNS)}</thead>{rows}</table>'
        "</div><p>Below, each module's relative error by step. Darker blue is nearer to the "
        "tolerance, and red is past it.</p>"
        f"{''.join(_errors(comparison, phase) for phase in _TITLES)}"
    )


def _errors(comparison: Comparison, phase: str) -> str:
    """Render one phase's errors as a table of modules by steps."""
    first, phases = comparison.first_difference, (phase, "initial weights" * (phase == "optimizer"))
    detailed = {record.step for record in comparison.other.records if record.items}
    cells: dict[str, dict[int, list[Check]]] = defaultdict(lambda: defaultdict(list))
    for check in comparison.checks:
        if check.phase in phases and check.step in detailed:
            cells[check.module or "(model)"][check.step].append(check)
    steps = sorted({step for row in cells.values() for step in row})
    rows = "".join(
        f"<tr><th>{_text(module)}</th>{''.join(_cell(row[step], first) for step in steps)}</tr>"
        for module, row in cells.items()
    )
    is_open = first.phase in phases if first else phase == "forward"
    return (
        f'<details{" open" * is_open}><summary>{_TITLES[phase]}</summary><div class="scroll">'
        f'<table class="errors"><thead>{_row("th", ["Module, step", *steps])}</thead>'
        f"<tbody>{rows}</tbody></table></div></details>"
    )


def _cell(checks: list[Check], first: Check | None) -> str:
    if not checks:
        return "<td></td>"
    check = first if first and first in checks else max(checks, key=lambda c: (c.failed, c.error))
    if check.failed:
        look = f'class="{"first" if check is first else "failed"}"'
    else:
        depth = max(1 + math.log10(check.severity or 1e-9) / 3, 0)
        look = f'style="background: rgba(0, 114, 178, {0.04 + 0.46 * depth:.2f})"'
    return f'<td {look} title="{_text(str(check))}">{check.error:.0e}</td>'


def _loss_curves(traces: Sequence[Trace]) -> str:
    """Draw the loss of each trace's first model as an SVG chart."""
    curves = [
        [
            (r.step, r.loss)
            for r in trace.records
            if r.step and math.isfinite(r.loss) and not r.model
        ]
        for trace in traces
    ]
    points = np.array([point for curve in curves for point in curve])
    if not len(points):
        return "<p>No loss is finite.</p>"
    low, span = points.min(0), np.ptp(points, axis=0)
    span[span == 0] = 1

    def x(step: float) -> str:
        return f"{_LEFT + (step - low[0]) / span[0] * (_WIDTH - _LEFT - 20):.1f}"

    def y(loss: float) -> str:
        return f"{_BOTTOM - (loss - low[1]) / span[1] * (_BOTTOM - 12):.1f}"

    shapes = [f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 4}">step</text>']
    for loss in low[1] + np.linspace(0, span[1], 5):
        shapes.append(f'<path d="M{_LEFT} {y(loss)}H{_WIDTH}" stroke="#e3e3e3"/>')
        shapes.append(
            f'<text x="{_LEFT - 8}" y="{y(loss)}" dy="4" text-anchor="end">{loss:.4g}</text>'
        )
    for step in np.arange(low[0], low[0] + span[0] + 1, math.ceil(span[0] / 15)):
        shapes.append(
            f'<text x="{x(step)}" y="{_BOTTOM + 18}" text-anchor="middle">{step:.0f}</text>'
        )
    legend = []
    for number, (trace, curve) in enumerate(zip(traces, curves, strict=True)):
        colour, shown = _COLOURS[number % len(_COLOURS)], curve[:: len(curve) // _POINTS + 1]
        # Curves that agree lie on each other, so each is thinner than the one beneath.
        line = f'stroke="{colour}" stroke-width="{4 * (len(traces) - number) - 2}"'
        path = " ".join(f"{x(step)},{y(loss)}" for step, loss in shown[:1] + shown)
        shapes.append(f'<polyline points="{path}" fill="none" stroke-linecap="round" {line}/>')
        legend.append(f'<span style="color: {colour}">&#9632;</span> {_text(trace.name)}')
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Loss by step">'
        f"{''.join(shapes)}</svg><p>{' &emsp; '.join(legend)}</p>"
    )
