"""Numbers that follow from the free sizes of tensors, as a tracer may compute with them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from polymp.porting.program import OPERATORS


class Symbolic:
    """A number that is known only when the port runs. `==` compares formulas, not values."""

    def __add__(self, other: Number) -> Number:
        return computed("+", self, other)

    def __radd__(self, other: Number) -> Number:
        return computed("+", self, other)

    def __sub__(self, other: Number) -> Number:
        return computed("-", self, other)

    def __rsub__(self, other: Number) -> Number:
        return computed("-", other, self)

    def __mul__(self, other: Number) -> Number:
        return computed("*", self, other)

    def __rmul__(self, other: Number) -> Number:
        return computed("*", self, other)

    def __truediv__(self, other: Number) -> Number:
        return computed("/", self, other)

    def __rtruediv__(self, other: Number) -> Number:
        return computed("/", other, self)

    def __floordiv__(self, other: Number) -> Number:
        return computed("//", self, other)

    def __neg__(self) -> Number:
        return computed("-", 0, self)

    def __bool__(self) -> bool:
        raise TypeError("a size is not known yet")


Number: TypeAlias = Any
"""A boolean, an integer, a float or a `Symbolic`."""


@dataclass(frozen=True)
class Dim(Symbolic):
    """The size of one dimension of a `Variable`."""

    variable: Any
    dim: int


@dataclass(frozen=True)
class Computed(Symbolic):
    operator: str
    left: Number
    right: Number


def computed(operator: str, left: Number, right: Number) -> Number:
    """Apply one of a program's `OPERATORS`, at once if both numbers are known."""
    if not isinstance(left, Symbolic) and not isinstance(right, Symbolic):
        return OPERATORS[operator](left, right)
    if (operator, right) in (("+", 0), ("-", 0), ("*", 1)):
        return left
    if operator in ("==", "!=") and left == right:
        return operator == "=="
    return Computed(operator, left, right)


def rounded_up(number: Number) -> Number:
    return -computed("int", number, -1)


def truncated(number: Number) -> Number:
    if _is_integer(number):
        return number
    return computed("max", computed("int", number, 1), computed("min", rounded_up(number), 0))


def dims_in(number: Number) -> Iterator[Dim]:
    if isinstance(number, Dim):
        yield number
    elif isinstance(number, Computed):
        yield from dims_in(number.left)
        yield from dims_in(number.right)


def spelled(number: Number, on_dim: Callable[[Dim], Any], apply: Callable[..., Any]) -> Any:
    """Rebuild a formula from `on_dim(dim)` and `apply(operator, left, right)`."""
    if isinstance(number, Computed):
        sides = (spelled(side, on_dim, apply) for side in (number.left, number.right))
        return apply(number.operator, *sides)
    return on_dim(number) if isinstance(number, Dim) else number


def _is_integer(number: Number) -> bool:
    if not isinstance(number, Computed):
        return type(number) in (int, Dim)
    keeps = number.operator in ("+", "-", "*", "//", "%", "min", "max")
    return number.operator == "int" or (
        keeps and all(map(_is_integer, (number.left, number.right)))
    )
