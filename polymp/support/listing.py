"""Formatting names for reports and error messages."""

from __future__ import annotations

from collections.abc import Mapping


def printable(text: str) -> str:
    r"""Write each character that has no glyph as its Python escape, such as `\x1b` or `\r`.

    Names come from other people's files. Unescaped, one could move a terminal's cursor, forge a
    line of a report, or make XML invalid. Escaping twice changes nothing more.
    """
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def abridged(names: list[str], most: int = 12) -> str:
    """Join the first `most` names with commas, and end in "..." if there are more."""
    return printable(", ".join(names[:most])) + (", ..." if len(names) > most else "")


def listed_problems(problems: Mapping[str, list[str]]) -> str:
    """Format one indented line for each kind of problem that has cases, listing all of them."""
    return "".join(
        f"\n  {kind}: {printable(', '.join(cases))}" for kind, cases in problems.items() if cases
    )
