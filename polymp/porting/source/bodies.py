"""Writing the statements of a `forward`."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping

from polymp.porting.program import (
    Body,
    Group,
    Name,
    Step,
    Target,
    Value,
    joined,
    names_assigned,
    names_read,
    parts,
)
from polymp.porting.source.expressions import Expressions
from polymp.porting.source.inlining import inlined, needs_of, optional_needs
from polymp.porting.source.layer_tree import Tree
from polymp.porting.source.loops import COPY, Loop, with_loops
from polymp.porting.source.spelling import indented, unused_name

# The result of these is something else than their first operand, and so gets another name.
_COMBINING = ("attention", "matmul", "einsum", "linear", "embedding", "lstm", "gru", "rnn", "topk")
_VAGUE = ("input", "x")
_VIEWS = ("astype", "expand", "flatten", "permute", "reshape", "squeeze", "transpose", "unsqueeze")
_RESULTS = {"arange": "positions", "add": "total", "sub": "difference", "mul": "product"}
_RESULTS |= dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), "mask")


class BodyWriter:
    """Writes one body. As a person would, it reuses a variable whose value is no longer needed.

    Args:
        inputs: The variable that holds each input.
        optional: The inputs that may be None, in which case whatever reads them is skipped.
    """

    def __init__(
        self,
        tree: Tree,
        layer: str,
        body: Body,
        inputs: Mapping[str, str],
        optional: Collection[str] = (),
    ) -> None:
        self._tree, self._layer, self._result, self._optional = tree, layer, body.result, optional
        self._needs = optional_needs(body, inputs, optional)
        self._spell = Expressions(tree, layer)
        self._spell.variables |= inputs
        self._spell.conditional = {name for name, needs in self._needs.items() if needs}
        steps = with_loops(
            body, lambda path: tree.loop_length(self._at(path)), self._spell.conditional
        )
        self._spell.inlined = inlined(
            steps, body.result, self._needs, lambda step: len(self._spell.step(step))
        )
        self._statements = [step for step in steps if step.target not in self._spell.inlined]
        self._roles = self._roles_of(steps)
        self._last_read = {
            name: at
            for at, operands in enumerate([*(s.operands for s in self._statements), [body.result]])
            for name in self._variables_read(*operands)
        }

    def lines(self) -> list[str]:
        lines: list[str] = []
        guard, opened_at = frozenset[str](), 0
        for at, step in enumerate(self._statements):
            statement, needs = self._statement(at, step), needs_of(step, self._needs)
            if needs and needs != guard:
                given = (f"{self._spell.variables[name]} is not None" for name in sorted(needs))
                opened_at, lines = len(lines), [*lines, f"if {' and '.join(given)}:"]
            for name in names_assigned(step.target) if needs else ():
                if self._last_read.get(name) == len(self._statements):
                    lines.insert(opened_at, f"{self._spell.variables[name]} = None")
            lines += indented(statement) if needs else statement
            guard = needs
        return [*lines, f"return {self._spell.value(self._result)}"]

    def _statement(self, at: int, step: Step) -> list[str]:
        if isinstance(step, Loop):
            target = self._target(at, step, step.target)
            layer = unused_name(["layer"], self._spell.variables.values())
            header = f"for {layer} in {self._spell.layers(step)}:"
            return [header, f"    {target} = {self._spell.step(step, layer)}"]
        value = self._spell.step(step)
        if not step.target:
            return [value]
        target = self._target(at, step, step.target)
        return [] if target == value else [f"{target} = {value}"]

    def _target(self, at: int, step: Step, target: Target) -> str:
        if not isinstance(target, str):
            inner = (self._target(at, step, each) if each else "_" for each in target)
            return f"({''.join(f'{each}, ' for each in inner)})"
        variables = self._spell.variables
        if target not in variables:
            variables[target] = self._variable(at, step, target)
        return variables[target]

    def _variable(self, at: int, step: Step, name: str) -> str:
        if name not in self._last_read:
            return "_"
        variables = self._spell.variables
        # A loop reads its arguments again, and a skipped statement must leave a None behind.
        is_fresh = isinstance(step, Loop) or self._needs[name]
        taken = {
            variable
            for other, variable in variables.items()
            if is_fresh or other in self._optional or self._last_read.get(other, -1) > at
        }
        source = self._source(step) if step.target == name else None
        wishes = [self._roles.get(name), source and variables[source]]
        if not (source and step.function in _VIEWS):
            wishes.append(self._maker(step, name))
        return unused_name(filter(None, wishes), taken | {"_"})

    def _maker(self, step: Step, name: str) -> str:
        """Name a value after what computed it, and not after how it was arranged since."""
        first = step.args[0] if step.function in _VIEWS else None
        if isinstance(first, Name) and (inner := self._spell.inlined.get(first.name)):
            return self._maker(inner, first.name)
        return _RESULTS.get(step.function) or re.sub(r"_\d+$", "", name)

    def _source(self, step: Step) -> str | None:
        """Return the value of which a function's result is a new form: its first operand."""
        keeps_role = step.variant is None and step.function not in _COMBINING
        first = step.args[0] if keeps_role and step.args else None
        if not isinstance(first, Name):
            return None
        inner = self._spell.inlined.get(first.name)
        return self._source(inner) if inner else first.name

    def _roles_of(self, steps: list[Step]) -> dict[str, str]:
        """Return the names that the layers which take a value, or the result, have for it."""
        pairs: list[tuple[Value, str]] = []
        for step in reversed(steps):
            if step.variant is not None:
                path = (
                    joined(step.function, str(step.start))
                    if isinstance(step, Loop)
                    else step.function
                )
                if kind := self._tree.class_of(self._at(path)):
                    pairs += zip(step.args, kind.forwards[step.variant].inputs, strict=True)
        for group in parts(self._result):
            if isinstance(group, Group):
                pairs += zip(group.items, group.keys, strict=False)
        roles = {
            value.name: role
            for value, role in pairs
            if isinstance(value, Name) and role not in _VAGUE
        }
        for step in steps:  # what starts a loop goes straight into the loop's variable
            if step.function == COPY and isinstance(first := step.args[0], Name):
                if first.name in self._spell.variables:
                    roles.pop(str(step.target), None)
                elif step.target in roles:
                    roles[first.name] = roles[str(step.target)]
        return roles

    def _variables_read(self, *values: Value) -> Iterator[str]:
        for name in names_read(*values):
            inner = self._spell.inlined.get(name)
            yield from self._variables_read(*inner.operands) if inner else [name]

    def _at(self, path: str) -> str:
        return joined(self._layer, path) if path else self._layer
