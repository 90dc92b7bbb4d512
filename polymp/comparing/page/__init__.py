"""Comparisons as one HTML page, which fetches nothing. Only its filter needs a script."""

from __future__ import annotations

import base64
import hashlib
import math
import re
from collections.abc import Sequence
from importlib import resources

import jinja2

from polymp.comparing import reports
from polymp.comparing.page import charts
from polymp.comparing.result import Comparison, shown
from polymp.errors import printable


def page(comparisons: Sequence[Comparison]) -> str:
    """Return the page for comparisons that share their reference."""
    template, style, script = (
        resources.files(__name__).joinpath(name).read_text("utf-8")
        for name in ("page.html", "style.css", "filter.js")
    )
    environment = jinja2.Environment(autoescape=True, finalize=_printable)
    environment.filters |= {"shown": shown, "number": _number}
    firsts = [first.step for each in comparisons if (first := each.first_difference)]
    return environment.from_string(re.sub(r"\n\s*", "", template)).render(
        comparisons=comparisons,
        traces=[comparisons[0].reference, *(each.other for each in comparisons)],
        first_step=min(firsts, default=None),
        charts=charts,
        reports=reports,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _printable(value: object) -> object:
    return printable(value) if type(value) is str else value  # finished markup has another type


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "\N{INFINITY}"
    return f"{value:.1e}" if value else "0"
