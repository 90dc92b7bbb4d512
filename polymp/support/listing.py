"""Formatting names for reports and error messages."""

from __future__ import annotations

from collections.abc import Mapping

from polymp.errors import printable


def abridged(names: list[str], most: int = 12) -> str:
    """Join the first `most` names with commas, and end in "..." if there are more."""
    return printable(", ".join(names[:most])) + (", ..." if len(names) > most else "")


def listed_problems(problems: Mapping[str, list[str]]) -> str:
    """Format one indented line for each kind of problem that has cases, listing all of them."""
    return "".join(
        f"\n  {kind}: {printable(', '.join(cases))}" for kind, cases in problems.items() if cases
    )
