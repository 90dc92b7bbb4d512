"""The lowered model before it is split: operations on variables, inside nested calls of layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from polymp.interfaces.types import Module
from polymp.porting.capture.refusals import Problem
from polymp.porting.capture.sizes import dims_in
from polymp.porting.program import Formula, Value

PASS = "pass"
"""The operation by which a layer returns a tensor that it was given. It becomes no step."""


@dataclass(eq=False)
class Variable:
    """A tensor that is assigned once. A size is an int, a `Symbolic` or a tracer's formula."""

    shape: tuple[Any, ...] = ()
    dtype: str = ""
    """It may be empty, like the shape, for a value inside one rule."""
    maker: Operation | None = None
    stored: tuple[str, Any] | None = None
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

    @property
    def measures(self) -> list[Variable]:
        """The variables of which it reads a size."""
        return [dim.variable for each in self.operands for dim in dims_in(each)]


@dataclass(eq=False)
class Call:
    """One call of a layer, which `path` leads to from the layer that calls it."""

    layer: Module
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


class Unavailable(Exception):
    """The tensors at hand do not determine a size, or formulas cannot express it."""


@dataclass(frozen=True)
class TracedCall:
    """One mode of a model, lowered."""

    root: Call
    """The call of the model, whose arguments are its inputs."""
    outputs: dict[str, Variable]
    result: Value
    """The containers around the `outputs`."""
    conditions: list[Formula]
    """What the trace assumed of the inputs' free sizes."""
    spell: Callable[[Any, Mapping[Variable, str]], Value] | None = None
    """Writes a formula of the tracer's own with the sizes of named tensors, or is `Unavailable`."""

    @property
    def problems(self) -> list[Problem]:
        return [each.problem for each in self.root.operations() if each.problem]


def needed_for(
    results: Iterable[Variable],
    root: Call,
    effects: bool = True,
    behind: Callable[[Any], Iterable[Operation]] = lambda operand: (),
) -> set[Operation]:
    """Return the operations that results and effects need. `behind` adds some for an operand."""
    needed = {variable.maker for variable in results if variable.maker}
    for operation in reversed(list(root.operations())):
        if operation in needed or (effects and operation.has_effect):
            makers = (each.maker for each in (*operation.reads, *operation.measures))
            needed |= {operation, *filter(None, makers)}
            needed.update(each for operand in operation.operands for each in behind(operand))
    return needed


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
