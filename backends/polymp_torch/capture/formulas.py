"""Writing the sympy expression of a size as a formula over the sizes of tensors at hand."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import sympy

from polymp.porting.capture.graph import Unavailable, Variable
from polymp.porting.program import Formula, Size, Value

_OPERATORS = {
    "Mul": "*",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "IntTrueDiv": "/",
    "FloatTrueDiv": "/",
    "Max": "max",
    "Min": "min",
    "FloatPow": "pow",
    "Equality": "==",
    "Unequality": "!=",
    "StrictLessThan": "<",
    "LessThan": "<=",
    "StrictGreaterThan": ">",
    "GreaterThan": ">=",
    "And": "and",
    "Or": "or",
}


def spell(expression: Any, tensors: Mapping[Variable, str]) -> Value:
    return Sizes((name, variable.shape) for variable, name in tensors.items()).value(expression)


class Sizes:
    """The sizes of some named tensors. Of two that are equal, the first is used."""

    def __init__(self, shapes: Iterable[tuple[str, tuple[Any, ...]]]) -> None:
        self._known: dict[Any, Size] = {}
        for name, shape in shapes:
            for dim, size in enumerate(shape):
                if not isinstance(size, int):
                    self._known.setdefault(size, Size(name, dim))

    def value(self, expression: Any) -> Value:
        if expression in self._known:
            return self._known[expression]
        if not expression.free_symbols:
            if expression in (sympy.true, sympy.false):
                return bool(expression)
            return int(expression) if expression.is_integer else float(expression)
        if expression.is_integer and (related := self._related(expression)) is not None:
            return related
        return self._composed(type(expression).__name__, expression.args)

    def _related(self, expression: Any) -> Value:
        """Try a known size plus, times or divided by a whole number."""
        for size, source in self._known.items():
            if size.free_symbols != expression.free_symbols:
                continue
            if (difference := expression - size).is_Integer:
                return _shifted(source, int(difference))
            if (ratio := expression / size).is_Rational:
                scaled = source if ratio.p == 1 else Formula("*", source, int(ratio.p))
                return scaled if ratio.q == 1 else Formula("//", scaled, int(ratio.q))
        return None

    def _composed(self, kind: str, args: tuple[Any, ...]) -> Value:
        values: list[Any] = [self.value(each) for each in args]
        match kind, values:
            case "Add", _:
                total = functools.reduce(_sum, [v for v in values if not isinstance(v, int)])
                return _shifted(total, sum(v for v in values if isinstance(v, int)))
            case "FloorDiv" | "CleanDiv", [dividend, divisor] if args[1].is_Integer and divisor > 0:
                return _divided(dividend, divisor)
            case "Pow" | "PowByNatural", [base, power] if power in range(1, 9):
                return functools.reduce(functools.partial(Formula, "*"), [base] * power)
            case "Pow" | "PowByNatural", [base, power]:
                result = Formula("pow", base, power)
                return Formula("int", result, 1) if kind == "PowByNatural" else result
            case "ToFloat", [value]:
                return Formula("*", value, 1.0)
            case "OpaqueUnaryFn_sqrt", [value]:
                return Formula("pow", value, 0.5)
            case "FloorToInt" | "floor", [value]:
                return Formula("int", value, 1)
            case "TruncToInt", [value]:
                floor, ceiling = (self._composed(k, args) for k in ("FloorToInt", "CeilToInt"))
                return Formula("max", floor, Formula("min", ceiling, 0))
            case "CeilToInt" | "ceiling", [value]:
                return Formula("-", 0, Formula("int", value, -1))
            case "Not", [value]:
                return Formula("==", value, False)
        if kind not in _OPERATORS:
            raise Unavailable(kind)
        return functools.reduce(functools.partial(Formula, _OPERATORS[kind]), values)


def _sum(left: Value, right: Value) -> Value:
    match right:
        case Formula("*", -1, subtracted):
            return Formula("-", left, subtracted)
    return Formula("+", left, right)


def _split_offset(value: Value) -> tuple[Value, int]:
    match value:
        case Formula("+" | "-" as sign, inner, int(offset)):
            return inner, offset if sign == "+" else -offset
    return value, 0


def _shifted(value: Value, amount: int) -> Value:
    value, offset = _split_offset(value)
    offset += amount
    return Formula("+" if offset > 0 else "-", value, abs(offset)) if offset else value


def _divided(dividend: Value, divisor: int) -> Value:
    """Merge the divisions of successive strides: (a // m + c) // n is (a + c * m) // (m * n)."""
    inner, offset = _split_offset(dividend)
    first = inner.right if isinstance(inner, Formula) and inner.operator == "//" else None
    if isinstance(inner, Formula) and isinstance(first, int) and first > 0:
        return Formula("//", _shifted(inner.left, offset * first), first * divisor)
    return Formula("//", dividend, divisor)
