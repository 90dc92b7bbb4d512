"""Comparisons as one HTML page, which fetches nothing. Only its filter needs a script."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources

from polymp.recording import reports
from polymp.recording.page import charts, tables
from polymp.recording.page.markup import Html, element, layer_name, number
from polymp.recording.result import Check, Comparison


def page(comparisons: Sequence[Comparison]) -> str:
    """Return the page for comparisons that share their reference."""
    style, script = (
        resources.files(__name__).joinpath(name).read_text("utf-8")
        for name in ("style.css", "filter.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Names are escaped. Even so, the browser is told to load nothing and run only this script.
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    firsts = [first for each in comparisons if (first := each.first_difference)]
    traces = [comparisons[0].reference, *(each.other for each in comparisons)]
    head = element(
        "head",
        Html('<meta charset="utf-8">'),
        Html('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        Html(f'<meta http-equiv="Content-Security-Policy" content="{policy}">'),
        element("title", f"{_headline(bool(firsts))}: polymp compare"),
        element("style", Html(style)),
    )
    body = element(
        "body",
        element("h1", _headline(bool(firsts))),
        *map(_verdict, comparisons),
        element("h2", "Loss"),
        charts.losses(traces, min((first.step for first in firsts), default=None)),
        *(_section(each, f"run{index}") for index, each in enumerate(comparisons, 1)),
        element("script", Html(script)),
    )
    return f"<!doctype html>\n{element('html', head, body, lang='en')}\n"


def _headline(differs: bool) -> str:
    return "The runs differ" if differs else "The runs agree"


def _verdict(comparison: Comparison) -> Html:
    first = comparison.first_difference
    parts = (
        [element("h2", f"First difference: {comparison.title}"), _facts(comparison, first)]
        if first
        else [element("p", comparison.finding)]
    )
    if comparison.cause:
        parts.append(element("p", element("strong", "Likely cause: "), comparison.cause))
    remarks = [("Question: ", comparison.questions), ("Note: ", comparison.notes)]
    for label, texts in remarks:
        parts += (element("p", element("strong", label), text, class_="remark") for text in texts)
    return element("section", *parts, class_="verdict differs" if first else "verdict")


def _facts(comparison: Comparison, first: Check) -> Html:
    facts = [
        ("Step", str(first.step)),
        ("Phase", first.phase),
        *(
            (f"Layer in {run}", "none" if module is None else layer_name(module))
            for run, module in zip(comparison.runs, first.modules, strict=True)
        ),
        ("Tensor", first.tensor + " (from an eager replay)" * first.replayed),
        ("Error", number(first.error)),
        ("Tolerance", number(first.tolerance)),
    ]
    return element("dl", *(element("div", element("dt", k), element("dd", v)) for k, v in facts))


def _section(comparison: Comparison, anchor: str) -> Html:
    rows = tables.rows_of(comparison, anchor)
    return element(
        "section",
        element("h2", comparison.title),
        tables.plain(reports.COLUMNS, reports.summary(comparison)),
        element("h3", "Error along the layers"),
        charts.errors(comparison, rows),
        element("h3", "Paired layers"),
        tables.paired(comparison, rows),
        tables.leftovers(comparison),
    )
