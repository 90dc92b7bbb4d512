"""Turning a model's names and values into source text.

A model's names are arbitrary text. They reach the source only through this module: as identifiers
if that is what they are, and otherwise as string literals.
"""

from __future__ import annotations

import ast
import itertools
import keyword
import math
import re
from collections.abc import Collection, Iterable

_OWN = "self polymp nn ops math collections functools load Outputs given require named_tuple"
_BUILTIN = "super range list tuple dict getattr setattr isinstance min max int float str"
RESERVED = frozenset(f"{_OWN} {_BUILTIN} AttributeError forward variant".split())
"""The names that generated code relies on, which nothing from the model may hide."""

_IDENTIFIER = re.compile(r"(?!__)[A-Za-z_][A-Za-z0-9_]*")  # a class would mangle a leading "__"


def is_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(name)) and not keyword.iskeyword(name)


def unused_name(wishes: Iterable[str], taken: Collection[str]) -> str:
    """Return the first wish that is a free identifier, or else the first with a number."""
    wishes = [name for name in wishes if is_identifier(f"{name}_2")] or ["value"]
    numbered = (f"{wishes[0]}_{number}" for number in itertools.count(2))
    return next(
        name
        for name in itertools.chain(wishes, numbered)
        if is_identifier(name) and name not in taken and name not in RESERVED
    )


def literal(value: object) -> str:
    """Spell None, a boolean, a number or a string."""
    if isinstance(value, float) and not math.isfinite(value):
        return "math.nan" if math.isnan(value) else "math.inf" if value > 0 else "-math.inf"
    return ascii(value)


def attribute(owner: str, key: str) -> str:
    return f"{owner}.{key}" if is_identifier(key) else f"getattr({owner}, {literal(key)})"


def assignment(owner: str, key: str, value: str) -> str:
    if is_identifier(key):
        return f"{owner}.{key} = {value}"
    return f"setattr({owner}, {literal(key)}, {value})"


def call(function: str, *arguments: str) -> str:
    return f"{function}({', '.join(arguments)})"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def requirement(condition: str) -> str:
    return call("require", condition, literal(ast.unparse(ast.parse(condition))))


def refusal(message: str) -> str:
    return f"raise polymp.SetupError({literal(message)})"
