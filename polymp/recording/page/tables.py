"""The page's tables: the phases, the paired layers with their filter, and what is left over."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from polymp.recording.page.markup import Html, element, joined, layer_name, number
from polymp.recording.result import Check, Comparison, LayerPair, Phase, shown


@dataclass(frozen=True)
class Row:
    """A pair of layers, with its worst check in each phase. The charts link to its `anchor`."""

    number: int
    anchor: str
    pair: LayerPair
    checks: Mapping[Phase, Check]


def rows_of(comparison: Comparison, anchor: str) -> list[Row]:
    return [
        Row(number, f"{anchor}-layer{number}", pair, checks)
        for number, (pair, checks) in enumerate(comparison.worst_by_pair().items(), 1)
    ]


def phases_of(rows: Sequence[Row]) -> list[Phase]:
    """List the phases in which any of the layers was checked. The data belongs to no layer."""
    checked = {phase for row in rows for phase in row.checks} - {"data"}
    return [phase for phase in get_args(Phase) if phase in checked]


def plain(columns: Iterable[str], rows: Iterable[Sequence[str]]) -> Html:
    """Return a table of texts. A row whose second cell says "differs" is marked."""
    body = (
        element(
            "tr",
            *(element("td", cell) for cell in row),
            class_="failed" if row[1] == "differs" else None,
        )
        for row in rows
    )
    return _table(columns, body)


def paired(comparison: Comparison, rows: Sequence[Row]) -> Html:
    if not rows:
        return element("p", "No layers were paired.")
    phases, first = phases_of(rows), comparison.first_difference
    columns = ["#", *comparison.runs, *map(str.capitalize, phases), "Type", "Paired by"]
    search = element(
        "input", type="search", placeholder="Filter by name or type", aria_label="Filter the layers"
    )
    controls = element(
        "p",
        search,
        element("label", element("input", type="checkbox"), " Only layers that differ"),
        element("output"),
        class_="filter",
        hidden="",  # until the script runs, which some viewers of CI artifacts forbid
    )
    table = _table(columns, (_pair(row, phases, first) for row in rows))
    legend = element("p", "Each cell has the error, and under it the tolerance.", class_="legend")
    return element("div", legend, controls, table, class_="pairs")


def leftovers(comparison: Comparison) -> Html:
    if not comparison.leftovers:
        return joined()
    rows = [(each.run, layer_name(each.name), each.what) for each in comparison.leftovers]
    summary = element("summary", f"Left over, and not compared: {len(rows)}")
    return element("details", summary, plain(["Run", "Name", "What"], rows))


def _table(columns: Iterable[str], rows: Iterable[Html]) -> Html:
    head = element("tr", *(element("th", column, scope="col") for column in columns))
    table = element("table", element("thead", head), element("tbody", *rows))
    return element("div", table, class_="scroll", tabindex=0)


def _pair(row: Row, phases: Sequence[Phase], first: Check | None) -> Html:
    types = " / ".join(filter(None, dict.fromkeys(row.pair.types)))
    return element(
        "tr",
        element("td", str(row.number), class_="quiet"),
        *(element("td", layer_name(module), class_="name") for module in row.pair.modules),
        *(_measured(row.checks.get(phase), first) for phase in phases),
        element("td", types),
        element("td", row.pair.basis, class_="quiet"),
        id=row.anchor,
        data_words=" ".join([*map(shown, row.pair.modules), types]),
        data_differs="" if any(check.failed for check in row.checks.values()) else None,
    )


def _measured(check: Check | None, first: Check | None) -> Html:
    if check is None:
        return element("td")
    return element(
        "td",
        number(check.error),
        element("small", f"{'>' if check.failed else '≤'} {number(check.tolerance)}"),
        class_=outcome(check, first),
        title=f"step {check.step}, {check.tensor}",
    )


def outcome(check: Check, first: Check | None) -> str:
    """Return the style class of a check."""
    return "first" if check is first else "failed" if check.failed else "passed"
