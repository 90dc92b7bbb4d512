"""A comparison as a terminal table and as JUnit XML."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import get_args
from xml.etree import ElementTree

from rich.table import Table

from polymp.recording.comparison import Check, Comparison, Phase

COLUMNS = ("Phase", "Result", "Checks", "Error", "Tolerance", "Step", "Module", "Tensor")


def printable(text: str) -> str:
    """Replace the characters that a terminal would obey or that XML forbids."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)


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
        if not checks:
            rows.append((phase, "not reached" if first else "not recorded", "0", *[""] * 5))
            continue
        worst = first if first and first.phase == phase else max(checks, key=lambda c: c.severity)
        rows.append(
            (phase, "differs" if worst.failed else "agrees", str(len(checks)), *_cells(worst))
        )
    return rows


def table(comparison: Comparison) -> Table:
    result = Table(*COLUMNS, title=printable(comparison.title), title_justify="left", box=None)
    for column in result.columns:
        column.overflow = "fold"
    for row in summary(comparison):
        result.add_row(*row, style="red" if row[1] == "differs" else None)
    return result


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
            map(printable, comparison.notes)
        )
    text: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return text


def _cells(check: Check) -> list[str]:
    numbers = f"{check.error:.1e}", f"{check.tolerance:.1e}", str(check.step)
    return [*numbers, printable(check.module or "(model)"), printable(check.tensor)]
