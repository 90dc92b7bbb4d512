"""The lowered model before it is split: operations on variables, inside nested calls of layers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from polymp_torch.capture.refusals import Problem

PASS = "pass"
"""The operation by which a layer returns a tensor that it was given. It becomes no step."""


@dataclass(eq=False)
class Variable:
    """A tensor that is assigned once. A size is an int, or a sympy expression of input sizes."""

    shape: tuple[Any, ...] = ()
    dtype: str = ""
    """Empty, like the shape, for a value inside one rule."""
    maker: Operation | None = None
    stored: tuple[str, torch.Tensor] | None = None
    """For a tensor that the model holds, one of its names, and itself."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def made_by(self, function: str) -> Operation | None:
        return self.maker if self.maker and self.maker.function == function else None


@dataclass(eq=False)
class Operation:
    """A future step. With a `problem` it stands for what could not be lowered."""

    function: str
    args: tuple[Any, ...]
    options: dict[str, Any]
    target: Any
    """A variable, or nested tuples of them."""
    is_layer: bool = False
    """Whether `function` is the path of a stock layer."""
    has_effect: bool = False
    problem: Problem | None = None

    @property
    def operands(self) -> list[Any]:
        return list(leaves((self.args, list(self.options.values()))))

    @property
    def reads(self) -> list[Variable]:
        return [each for each in self.operands if isinstance(each, Variable)]


@dataclass(eq=False)
class Call:
    """One call of a layer, which `path` leads to from the layer that calls it."""

    layer: torch.nn.Module
    path: str
    arguments: list[tuple[str, Variable]]
    items: list[Operation | Call] = field(default_factory=list)
    results: list[Variable] = field(default_factory=list)

    def operations(self) -> Iterator[Operation]:
        """Yield its operations and those of the calls inside it, in the order in which they run."""
        for item in self.items:
            yield from item.operations() if isinstance(item, Call) else [item]

    def keep(self, is_kept: Callable[[Operation], bool]) -> None:
        """Remove the other operations, and the calls that are then empty."""
        for item in self.items:
            if isinstance(item, Call):
                item.keep(is_kept)
        self.items = [i for i in self.items if (i.items if isinstance(i, Call) else is_kept(i))]


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, (list, tuple)):
        for item in tree:
            yield from leaves(item)
    else:
        yield tree


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to the leaves of nested lists and tuples, which all become tuples."""
    if isinstance(tree, (list, tuple)):
        return tuple(mapped(function, item) for item in tree)
    return function(tree)
