"""Writing one `forward` for layers of one class that took different paths through the original's.

The statements that they share stand once. Each of the others stands under a test of `self.form`.
"""

from __future__ import annotations

import ast
import copy
import difflib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from polymp.porting.source.merging import expression, without_numbers

FORM = "form"
_LEAST_SHARED = 0.4


class _Line(NamedTuple):
    statement: ast.stmt
    places: dict[int, int]
    """The statement's position in each form that runs it."""


def joined_forwards(functions: Sequence[Any]) -> tuple[list[Any], list[int]] | None:
    """Return functions that differ only in numbers, and the form of each; None if too unlike."""
    outlines = [*map(without_numbers, functions)]
    forms = [[*dict.fromkeys(outlines)].index(each) for each in outlines]
    lines: list[_Line] = []
    for form in dict.fromkeys(forms):
        body = enumerate(functions[forms.index(form)].body)
        lines = _aligned(lines, [_Line(statement, {form: at}) for at, statement in body])
    shared = sum(line.places.keys() == {*forms} for line in lines)
    if shared < max(_LEAST_SHARED * min(len(each.body) for each in functions), 2):
        return None
    names = [[each.arg for each in function.args.args] for function in functions]
    common = [
        each[0] for each in itertools.takewhile(lambda x: len({*x}) == 1, zip(*names, strict=False))
    ]
    rest = [f"{name}=None" for name in dict.fromkeys(itertools.chain(*names)) if name not in common]
    results: list[Any] = []
    for function, form in zip(functions, forms, strict=True):
        results += ast.parse(f"def forward({', '.join([*common, *rest])}): pass").body
        results[-1].body = _guarded(lines, function.body, form, {*forms})
    return [*map(ast.fix_missing_locations, results)], forms


def _aligned(known: list[_Line], new: list[_Line]) -> list[_Line]:
    first, second = ([ast.dump(line.statement) for line in each] for each in (known, new))
    lines: list[_Line] = []
    for change, a, b, c, d in difflib.SequenceMatcher(None, first, second, False).get_opcodes():
        both = (
            _Line(x.statement, x.places | y.places)
            for x, y in zip(known[a:b], new[c:d], strict=False)
        )
        lines += both if change == "equal" else known[a:b] + new[c:d]
    return lines


def _guarded(lines: list[_Line], own: list[ast.stmt], form: int, forms: set[int]) -> list[ast.stmt]:
    body: list[Any] = []
    before = forms
    for users, run in itertools.groupby(lines, lambda line: {*line.places}):
        part = [copy.deepcopy(own[x.places[form]] if form in users else x.statement) for x in run]
        if users == forms:
            body += part
        elif before == forms - users:
            body[-1].orelse, users = part, forms
        else:
            test = f"in {tuple(sorted(users))}" if len(users) > 1 else f"== {min(users)}"
            body.append(ast.If(expression(f"self.{FORM} {test}"), part, []))
        before = users
    return body
