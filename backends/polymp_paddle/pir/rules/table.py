"""The table of rules, and how a rule gets its arguments.

A rule takes an `Emitter`, then the operator's inputs in order, and as keyword-only parameters those
attributes that it needs. It returns the result, or a tuple of the first results.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from polymp_paddle.pir.emitter import Emitter

Rule: TypeAlias = Callable[..., Any]
RULES: dict[str, Rule] = {}
_FORMS: dict[object, Callable[[Emitter, Any], Any]] = {
    "Tensors": Emitter.tensors,
    "Ints": Emitter.ints,
    "Number": Emitter.number,
    "Operand": Emitter.operand,
    "Any": lambda emit, value: value,
}
_signature = functools.cache(inspect.signature)


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for these operators, and for their forms in place."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def apply(name: str, emit: Emitter, operands: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    """Give each input the form that its annotation names. By default that is a variable."""
    _, *parameters = _signature(RULES[name]).parameters.values()
    inputs = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    forms: Iterable[Any] = (
        _FORMS.get(str(x.annotation).removesuffix(" | None"), Emitter.tensor) for x in inputs
    )
    args = [None if x is None else form(emit, x) for form, x in zip(forms, operands, strict=False)]
    wanted = (each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
    return RULES[name](emit, *args, **{key: attributes[key] for key in wanted if key in attributes})
