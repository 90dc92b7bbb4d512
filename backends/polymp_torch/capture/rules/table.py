"""The table of rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

Rule: TypeAlias = Callable[..., Any]
"""Called with an `Emitter` and all of the operator's arguments in order. Returns its result."""

RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for every overload of these operators, and for their in-place forms."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def rename(**functions: str) -> None:
    """Register operators that `polymp.ops` has under another name."""
    for operator, function in functions.items():
        RULES[operator] = lambda emit, *_, function=function: emit.alike(function)
