"""A comparison for the terminal, and as JUnit XML."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import get_args
from xml.etree import ElementTree

from rich.table import Table

from polymp.comparing.result import Check, Comparison, Phase, shown
from polymp.errors import printable
from polymp.support.listing import abridged

COLUMNS = ("Phase", "Result", "Checks", "Error", "Tolerance", "Step", "Module", "Tensor")
_MOST_PAIRS = 60


def summary(comparison: Comparison) -> list[tuple[str, ...]]:
    """Return a row for each phase, with its worst check up to the first difference."""
    first, reached = comparison.first_difference, []
    for check in comparison.checks:
        reached.append(check)
        if check is first:
            break
    rows = []
    for phase in get_args(Phase):
        checks = [check for check in reached if check.phase == phase]
        if phase == "evaluation" and not (comparison.reference.evaluations or checks):
            continue
        if not checks:
            rows.append((phase, "not reached" if first else "not recorded", "0", *[""] * 5))
            continue
        worst = first if first and first.phase == phase else max(checks, key=lambda c: c.severity)
        rows.append(
            (
                phase,
                "differs" if worst.failed else "agrees",
                str(len(checks)),
                *_cells(worst, comparison),
            )
        )
    return rows


def terminal(comparison: Comparison) -> Iterator[Table | str]:
    """Yield the report's tables and lines. The verdict comes last, where a terminal shows it."""
    if comparison.leftovers or any(len(set(pair.modules)) > 1 for pair in comparison.pairs):
        yield _pair_table(comparison)
        yield ""
    result = _table(printable(comparison.title), *COLUMNS)
    for row in summary(comparison):
        result.add_row(*row, style="red" if row[1] == "differs" else None)
    yield result
    yield from map(printable, [*_remarks(comparison), comparison.verdict, ""])


def _table(title: str, *columns: str) -> Table:
    result = Table(*columns, title=title, title_justify="left", box=None)
    for column in result.columns:
        column.overflow = "fold"
    return result


def _pair_table(comparison: Comparison) -> Table:
    """List the pairs; of a large model, those around the first difference."""
    pairs, first = comparison.pairs, comparison.first_difference
    at = next((n for n, pair in enumerate(pairs) if first and pair.modules == first.modules), 0)
    start = max(min(at - _MOST_PAIRS // 2, len(pairs) - _MOST_PAIRS), 0)
    title = f"{len(pairs)} paired layers"
    if len(pairs) > _MOST_PAIRS:
        title += f", of which --html lists all and this {_MOST_PAIRS}"
    result = _table(title, *map(printable, comparison.runs), "Paired by")
    for pair in pairs[start : start + _MOST_PAIRS]:
        sides = zip(pair.modules, pair.types, strict=True)
        cells = (shown(name) + (f" ({kind})" if kind else "") for name, kind in sides)
        result.add_row(*map(printable, cells), pair.basis)
    return result


def _remarks(comparison: Comparison) -> Iterator[str]:
    for run in dict.fromkeys(comparison.runs):
        if names := [f"{x.name} ({x.what})" for x in comparison.leftovers if x.run == run]:
            yield f"Left over in {run} ({len(names)}): {abridged(names)}"
    yield from comparison.notes
    yield from comparison.questions


def junit(comparisons: Sequence[Comparison]) -> bytes:
    root = ElementTree.Element("testsuites")
    for comparison in comparisons:
        title, rows = printable(comparison.title), summary(comparison)
        failures, skipped = (
            sum(row[1].startswith(word) for row in rows) for word in ("differs", "not")
        )
        counts = {"tests": str(len(rows)), "failures": str(failures), "skipped": str(skipped)}
        suite = ElementTree.SubElement(root, "testsuite", counts, name=title, errors="0")
        for phase, result, *_ in rows:
            case = ElementTree.SubElement(suite, "testcase", classname=title, name=phase)
            if result == "differs":
                ElementTree.SubElement(case, "failure", message=printable(comparison.verdict))
            elif result != "agrees":
                ElementTree.SubElement(case, "skipped", message=result)
        ElementTree.SubElement(suite, "system-out").text = "\n".join(
            map(printable, _remarks(comparison))
        )
    text: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return text


def _cells(check: Check, comparison: Comparison) -> list[str]:
    numbers = f"{check.error:.1e}", f"{check.tolerance:.1e}", str(check.step)
    return [*numbers, printable(check.place(comparison.runs)), printable(check.tensor)]
