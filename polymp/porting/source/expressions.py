"""Spelling the values and steps of one layer's `forward`."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from polymp.porting.program import (
    ARITHMETIC,
    INCREMENT,
    REQUIRE,
    ByMode,
    Formula,
    Group,
    Name,
    Size,
    Step,
    Stored,
    Value,
    joined,
    names_read,
)
from polymp.porting.source.layer_tree import Tree
from polymp.porting.source.loops import COPY, Loop
from polymp.porting.source.spelling import call, is_identifier, literal, requirement

_FORMULAS = {
    "min": "min({}, {})",
    "max": "max({}, {})",
    "pow": "(float({}) ** {})",
    "int": "int({} // {})",
}


class Expressions:
    """The text has more parentheses than it needs, which `ast.unparse` later takes out."""

    def __init__(self, tree: Tree, layer: str) -> None:
        self._tree, self._layer = tree, layer
        self.variables: dict[str, str] = {}
        """The variable that holds each of the program's values."""
        self.inlined: Mapping[str, Step] = {}
        self.conditional: Collection[str] = ()
        """The values that are None if an optional input is left out."""

    def value(self, value: Value) -> str:
        match value:
            case Name(name) if name in self.inlined:
                return self.step(self.inlined[name])
            case Name(name):
                return self.variables.get(name, name)
            case Size(name, dim):
                return f"{self.value(Name(name))}.shape[{dim}]"
            case Stored(path):
                return self._tree.reference(self._layer, path)
            case Formula(symbol, left, right):
                pattern = _FORMULAS.get(symbol, f"({{}} {symbol} {{}})")
                return pattern.format(self.value(left), self.value(right))
            case ByMode(True, False):
                return "self.training"
            case ByMode(training, evaluation):
                return f"({self.value(training)} if self.training else {self.value(evaluation)})"
            case Group():
                return self._group(value)
        return literal(value)

    def step(self, step: Step, loop_variable: str = "layer") -> str:
        args = [*map(self.value, step.args)]
        if step.variant is not None:
            if keywords := self._tree.keywords.get(joined(self._layer, step.function)):
                args = [*map(str.__add__, keywords, args)]
            is_loop = isinstance(step, Loop)
            layer = loop_variable if is_loop else self._tree.reference(self._layer, step.function)
            return call(layer, *args, *([f"variant={step.variant}"] if step.variant else []))
        if step.function == COPY:
            return args[0]
        if step.function == INCREMENT:
            return call("polymp.backend().tensors.copy_", args[0], f"{args[0]} + 1")
        if step.function == REQUIRE:
            return requirement(args[0])
        if step.function in ARITHMETIC:
            return f"({args[0]} {step.function} {args[1]})"
        options = (f"{key}={self.value(value)}" for key, value in step.options)
        return call(f"ops.{step.function}", *args, *options)

    def layers(self, loop: Loop) -> str:
        whole = self._tree.reference(self._layer, loop.function)
        if not loop.start and loop.stop is None:
            return whole
        return f"list({whole})[{loop.start or ''}:{loop.stop or ''}]"

    def _group(self, group: Group) -> str:
        items = [*map(self.value, group.items)]
        if group.kind == "list":
            return f"[{', '.join(items)}]"
        if group.kind == "tuple":
            return f"({''.join(f'{item}, ' for item in items)})"
        if group.kind == "namedtuple":
            return call(f"named_tuple({', '.join(map(literal, group.keys))})", *items)
        may_lack = any(name in self.conditional for name in names_read(*group.items))
        maker, pairs = "given" if may_lack else "Outputs", zip(group.keys, items, strict=True)
        if all(map(is_identifier, group.keys)):
            return call(maker, *(f"{key}={item}" for key, item in pairs))
        return call(maker, f"**{{{', '.join(f'{literal(key)}: {item}' for key, item in pairs)}}}")
