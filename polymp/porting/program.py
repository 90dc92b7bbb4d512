"""A model as data: its layers, its tensors, and the steps of each `forward`.

docs/model-folders.md describes how these classes are stored.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from polymp.interfaces.weights import ParameterSettings

OPERATORS: Mapping[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
    "min": min,
    "max": max,
    "pow": lambda a, b: float(a) ** b,  # in floats, so that a result cannot grow without limit
    "int": lambda a, b: int(a // b),
}
"""What a `Formula` can do with two numbers. "int" is "//" with an integer result for floats too."""

ARITHMETIC = ("+", "-", "*", "/")
"""The operators that a step may apply to floating tensors, on which all frameworks agree."""

INCREMENT = "increment"
"""The step that adds 1 to a buffer in place, such as a norm's count of batches."""

REQUIRE = "require"
"""The step that refuses the call unless a condition on the sizes of inner tensors holds."""


@dataclass(frozen=True)
class Name:
    """An input of the `forward`, or the result of an earlier step."""

    name: str


@dataclass(frozen=True)
class Stored:
    """A parameter or buffer, by its dotted path from the layer that is running."""

    path: str


@dataclass(frozen=True)
class Size:
    """The size of one dimension of the tensor that is called `name`."""

    name: str
    dim: int


@dataclass(frozen=True)
class Formula:
    """One of `OPERATORS`, applied to two numbers."""

    operator: str
    left: Value
    right: Value


@dataclass(frozen=True)
class ByMode:
    """One value while the running layer is in training mode, and another in evaluation mode."""

    training: Value
    evaluation: Value


@dataclass(frozen=True)
class Group:
    """A container of values. A "dict" and a "namedtuple" have a key for each item."""

    kind: Literal["list", "tuple", "dict", "namedtuple"]
    items: tuple[Value, ...]
    keys: tuple[str, ...] = ()


Value: TypeAlias = "Name | Stored | Size | Formula | ByMode | Group | str | float | None"
Target: TypeAlias = "str | tuple[Target, ...]"


@dataclass(frozen=True)
class Step:
    """One assignment: `target = function(*args, **options)`, or the call of a layer."""

    target: Target
    """A name, or names into which the result is unpacked. () discards the result."""
    function: str
    """A name in `polymp.ops`, one of `ARITHMETIC`, `INCREMENT` or `REQUIRE`; or a layer's path."""
    args: tuple[Value, ...] = ()
    options: tuple[tuple[str, Value], ...] = ()
    variant: int | None = None
    """For the call of a layer, which of its class's `forwards` runs. None for a function."""

    @property
    def operands(self) -> tuple[Value, ...]:
        return (*self.args, *(value for _, value in self.options))

    def mapped(self, change: Callable[[Value], Value]) -> Step:
        """Return the step with `substituted(operand, change)` for each operand."""
        args = tuple(substituted(value, change) for value in self.args)
        options = tuple((key, substituted(value, change)) for key, value in self.options)
        return replace(self, args=args, options=options)


@dataclass(frozen=True)
class Body:
    """Steps that assign each name once, and the value that is then returned."""

    steps: tuple[Step, ...]
    result: Value


@dataclass(frozen=True)
class Forward:
    """One way in which a layer is called, with a body for each mode in which that happens."""

    inputs: tuple[str, ...]
    training: Body | None
    evaluation: Body | None


@dataclass(frozen=True)
class LayerClass:
    """What the layers of one kind compute. Several may have one name, with other `forwards`."""

    name: str
    forwards: tuple[Forward, ...] = ()
    """Empty for a layer that only holds others, or that the model never calls."""
    container: Literal["list", "dict"] | None = None
    """Whether its layers can be indexed, like a `ModuleList` or a `ModuleDict`."""
    layout: str | None = None
    """The stock kind of layer, such as "batch_norm", by whose rule its tensors are converted."""

    @property
    def steps(self) -> Iterator[Step]:
        for forward in self.forwards:
            for body in filter(None, (forward.training, forward.evaluation)):
                yield from body.steps


@dataclass(frozen=True)
class Layer:
    """A layer of the model: a stock one from `polymp.nn`, or one of the program's classes."""

    kind: str | int
    """The name of the stock class, or an index into `Program.classes`."""
    options: tuple[tuple[str, Value], ...] = ()
    """The arguments of a stock class."""
    training: bool = False


@dataclass(frozen=True)
class TensorInfo:
    """A tensor of the model. A "constant" is a buffer that no state dict holds."""

    role: Literal["parameter", "frozen", "buffer", "constant"]
    dtype: str
    shape: tuple[int, ...]
    checksum: int = 0
    """The CRC-32 of its bytes."""
    settings: ParameterSettings = field(default_factory=ParameterSettings)


@dataclass(frozen=True)
class Alias:
    """A further name of an earlier layer or tensor, such as a tied weight."""

    of: str


@dataclass(frozen=True)
class Input:
    """A tensor that the model's caller passes."""

    dtype: str
    shape: tuple[int | None, ...]
    """None for a size that may vary."""
    optional: bool = False
    """Whether it may be left out. Without a `default`, so are the results that need it."""
    default: Body | None = None
    """Computes what stands in for it from the other inputs."""

    @property
    def needs(self) -> list[str]:
        """The inputs that the default reads."""
        steps, result = (self.default.steps, self.default.result) if self.default else ((), None)
        made = {name for step in steps for name in names_assigned(step.target)}
        read = names_read(*(each for step in steps for each in step.operands), result)
        return [name for name in dict.fromkeys(read) if name not in made]


@dataclass(frozen=True)
class Signature:
    """How the model is called. The inputs are those of the first `forward` of its class."""

    parameters: Mapping[str, Value]
    """Each argument: an input's `Name`, a value that the capture fixed, or a `Group` of these."""
    positional: int
    """How many of the first parameters may be passed by position."""
    inputs: Mapping[str, Input]
    conditions: tuple[Formula, ...] = ()
    """What must hold for the inputs' sizes."""


@dataclass(frozen=True)
class Program:
    """A whole model. Layers and tensors have their dotted names, and the model itself is ""."""

    classes: tuple[LayerClass, ...]
    layers: Mapping[str, Layer | Alias]
    """Parents come before their children."""
    tensors: Mapping[str, TensorInfo | Alias]
    signature: Signature
    origin: Mapping[str, str] = field(default_factory=dict)
    """The versions of what wrote the program. Nothing depends on them."""

    @property
    def inner_conditions(self) -> list[str]:
        """Describes each `REQUIRE` step."""
        found = (
            f"{described(step.args[0])}, in {kind.name}"
            for kind in self.classes
            for step in kind.steps
            if step.function == REQUIRE and step.variant is None
        )
        return list(dict.fromkeys(found))

    @property
    def settings(self) -> dict[str, ParameterSettings]:
        """Of the parameters that have settings of their own."""
        infos = ((n, each) for n, each in self.tensors.items() if isinstance(each, TensorInfo))
        return {name: each.settings for name, each in infos if each.settings != ParameterSettings()}


def filled(given: Input, value: int, like: str) -> Body:
    """Return the default of an input that is one value, in the shape of another input."""
    shape = Group("list", tuple(Size(like, dim) for dim in range(len(given.shape))))
    target = f"full_{like}"
    return Body((Step(target, "full", (shape, value, given.dtype)),), Name(target))


def substituted(value: Value, change: Callable[[Value], Value]) -> Value:
    """Apply `change` to every value inside `value`, innermost first, and last to itself."""
    if isinstance(value, Group):
        value = replace(value, items=tuple(substituted(item, change) for item in value.items))
    elif isinstance(value, Formula):
        left, right = substituted(value.left, change), substituted(value.right, change)
        value = Formula(value.operator, left, right)
    elif isinstance(value, ByMode):
        value = ByMode(substituted(value.training, change), substituted(value.evaluation, change))
    return change(value)


def parts(*values: Value) -> Iterator[Value]:
    """Yield the values and everything inside them."""
    for value in values:
        yield value
        if isinstance(value, Group):
            yield from parts(*value.items)
        elif isinstance(value, Formula):
            yield from parts(value.left, value.right)
        elif isinstance(value, ByMode):
            yield from parts(value.training, value.evaluation)


def names_read(*values: Value) -> list[str]:
    return [part.name for part in parts(*values) if isinstance(part, (Name, Size))]


def names_assigned(target: Target) -> list[str]:
    if isinstance(target, str):
        return [target]
    return [name for inner in target for name in names_assigned(inner)]


def described(value: Value) -> str:
    """Spell a condition on sizes as Python would."""
    if isinstance(value, Size):
        return f"{value.name}.shape[{value.dim}]"
    if not isinstance(value, Formula):
        return repr(value)
    if value.operator in ("min", "max", "pow"):
        return f"{value.operator}({described(value.left)}, {described(value.right)})"
    left, right = (
        f"({described(side)})" if isinstance(side, Formula) else described(side)
        for side in (value.left, value.right)
    )
    return f"{left} {'//' if value.operator == 'int' else value.operator} {right}"


def joined(prefix: str, path: str) -> str:
    return f"{prefix}.{path}" if prefix else path
