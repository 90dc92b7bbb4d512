"""Breaking long lines of generated source at their brackets."""

from __future__ import annotations

import re

WIDTH = 100
_SHORTEST = 8  # so that x.shape[1] stays whole

_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[][(){},]""")


def wrapped(line: str) -> list[str]:
    """Open the largest pair of brackets, and if need be give each item in it a line of its own."""
    pairs = _outer_pairs(line) if len(line) > WIDTH else []
    if not pairs:
        return [line]
    start, *commas, end = max(pairs, key=lambda pair: pair[-1] - pair[0])
    margin = line[: len(line) - len(line.lstrip())]
    inner = [f"{margin}    {line[start + 1 : end]}"]
    if len(inner[0]) > WIDTH and commas:
        spans = zip([start, *commas], [*commas, end], strict=True)
        items = (line[before + 1 : after].strip() for before, after in spans)
        inner = [f"{margin}    {item}," for item in items if item]
    body = [piece for each in inner for piece in wrapped(each)]
    return [line[: start + 1], *body, margin + line[end:]]


def _outer_pairs(line: str) -> list[list[int]]:
    """For each outermost pair of brackets that is worth opening: its start, commas and end."""
    pairs: list[list[int]] = []
    depth = 0
    for token in _TOKEN.finditer(line):
        if token[0] in "([{":
            pairs += [] if depth else [[token.start()]]
            depth += 1
        elif token[0] in ")]},":
            if depth == 1:
                pairs[-1].append(token.start())
            depth -= token[0] != ","
    return [pair for pair in pairs if pair[-1] > pair[0] + _SHORTEST]
