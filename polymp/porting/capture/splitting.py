"""Giving each call of a layer a body of its own, which reads only its inputs and tensors."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from polymp.errors import SetupError
from polymp.porting.capture.example import unused_name
from polymp.porting.capture.graph import (
    PASS,
    Call,
    Operation,
    TracedCall,
    Unavailable,
    Variable,
    leaves,
    needed_for,
)
from polymp.porting.capture.sizes import Dim, Symbolic, spelled
from polymp.porting.capture.tensors import ModelTensors
from polymp.porting.program import (
    Body,
    Formula,
    Group,
    Name,
    Size,
    Step,
    Stored,
    Target,
    Value,
    substituted,
)

_RESULT_NAMES = {"+": "total", "-": "difference", "*": "product", "/": "quotient"}
_RESERVED = ("self", "variant", "ops", "nn")


@dataclass(eq=False)
class Piece:
    """The body of one call. Which variant its steps call is settled when the modes are merged."""

    call: Call
    inputs: dict[str, Any] = field(default_factory=dict)
    """What the caller passes for each name: a variable, or the expression of a size."""
    outputs: list[Variable] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    callees: dict[int, Piece] = field(default_factory=dict)
    """The piece that each step calls, by the step's position."""
    result: Value = None


def split(trace: TracedCall, tensors: ModelTensors | None) -> Piece:
    reads = _uses(trace.root) + Counter(trace.root.results)
    splitter = _Splitter(trace, trace.root, tensors, reads)
    outputs = {name: splitter.value(variable) for name, variable in trace.outputs.items()}
    splitter.piece.result = substituted(
        trace.result, lambda value: outputs[value.name] if isinstance(value, Name) else value
    )
    return splitter.piece


def flat_body(trace: TracedCall, result: Variable) -> Body | None:
    """Return the steps from the model's inputs to a variable, if they need none of its tensors."""
    needed = needed_for([result], trace.root, effects=False)
    operations = [each for each in trace.root.operations() if each in needed]
    if result.stored or any(x.is_layer or any(y.stored for y in x.reads) for x in operations):
        return None
    root = replace(trace.root, items=[*operations], results=[result])
    piece = split(replace(trace, root=root, outputs={"x": result}, result=Name("x")), None)
    return Body(tuple(piece.steps), piece.result)


def _uses(call: Call) -> Counter[Variable]:
    return Counter(x for each in call.operations() for x in (*each.reads, *each.measures))


class _Splitter:
    def __init__(
        self,
        trace: TracedCall,
        call: Call,
        tensors: ModelTensors | None,
        all_reads: Counter[Variable],
    ) -> None:
        self._trace, self._call, self._tensors, self._all_reads = trace, call, tensors, all_reads
        is_root = call is trace.root
        self._names: dict[Variable, str] = {}
        self._taken = set(_RESERVED[:1] if is_root else _RESERVED)
        self.piece = Piece(call)
        operations, reads = list(call.operations()), _uses(call)
        made = dict.fromkeys(x for operation in operations for x in leaves(operation.target))
        for label, variable in call.arguments:
            if is_root or (variable in reads and variable not in self._names):
                self._add_input(label, variable)
        # A layer may also read what it was not passed, such as an attribute that another has set.
        for variable in (x for operation in operations for x in operation.reads):
            if variable not in made and variable not in self._names and not variable.stored:
                self._add_input("hidden", variable)
        for item in call.items:
            if isinstance(item, Call):
                self._add_call(item)
            else:
                self._add_operation(item)
        if not is_root:
            # What others read without its being returned comes after the declared results.
            declared = [x for x in call.results if x in self._names and x in made]
            leaked = [x for x in made if all_reads[x] > reads[x]]
            self.piece.outputs = list(dict.fromkeys(declared + leaked))
            results = tuple(self.value(each) for each in self.piece.outputs)
            self.piece.result = results[0] if len(results) == 1 else Group("tuple", results)

    def value(self, operand: Any, nearest: tuple[Variable, ...] = ()) -> Value:
        """Spell an operand. A size is taken from the `nearest` tensors if they have it."""
        if isinstance(operand, (list, tuple)):
            return Group("list", tuple(self.value(item, nearest) for item in operand))
        if operand is None or isinstance(operand, (int, float, str)):
            return operand
        if isinstance(operand, Symbolic):
            formula: Value = spelled(operand, self._dim, Formula)
            return formula
        if not isinstance(operand, Variable):
            return self._size(operand, nearest)
        if operand not in self._names:
            assert operand.stored is not None
            assert self._tensors is not None
            if path := self._tensors.path_from(self._call.layer, *operand.stored):
                return Stored(path)
            self._add_input(operand.stored[0].rpartition(".")[2], operand)
        return Name(self._names[operand])

    def _dim(self, size: Dim) -> Value:
        if size.variable in self._names:
            return Size(self._names[size.variable], size.dim)
        return self._passed(size)

    def _size(self, expression: Any, nearest: tuple[Variable, ...]) -> Value:
        order = {x: self._names[x] for x in (*nearest, *self._names) if x in self._names}
        assert self._trace.spell is not None
        try:
            return self._trace.spell(expression, order)
        except Unavailable as error:
            if self._call is self._trace.root:
                raise SetupError(
                    f"The model cannot be ported: it computes a size with {error}, which a port "
                    "cannot. Compute it with +, -, *, //, %, min and max."
                ) from None
        return self._passed(expression)

    def _passed(self, expression: Any) -> Value:
        """Let the caller pass a size that none of this layer's tensors has."""
        passed = (name for name, given in self.piece.inputs.items() if given == expression)
        if (name := next(passed, None)) is None:
            self.piece.inputs[name := self._new_name("size")] = expression
        return Name(name)

    def _add_input(self, label: str, variable: Variable) -> None:
        self._names[variable] = self._new_name(label)
        self.piece.inputs[self._names[variable]] = variable

    def _add_operation(self, operation: Operation) -> None:
        spell = functools.partial(self.value, nearest=tuple(operation.reads))
        args = tuple(map(spell, operation.args))
        if operation.function == PASS:
            assert isinstance(args[0], Name)
            self._names[operation.target] = args[0].name
            return
        options = tuple((key, spell(value)) for key, value in operation.options.items())
        target = self._target(operation.target, operation.function)
        variant = 0 if operation.is_layer else None
        self.piece.steps.append(Step(target, operation.function, args, options, variant))

    def _add_call(self, call: Call) -> None:
        callee = _Splitter(self._trace, call, self._tensors, self._all_reads).piece
        nearest = tuple(variable for _, variable in call.arguments)
        args = tuple(self.value(given, nearest) for given in callee.inputs.values())
        outputs = callee.outputs[0] if len(callee.outputs) == 1 else callee.outputs
        self.piece.callees[len(self.piece.steps)] = callee
        self.piece.steps.append(Step(self._target(outputs, call.path), call.path, args, variant=0))

    def _target(self, variables: Any, function: str) -> Target:
        if not isinstance(variables, Variable):
            return tuple(self._target(each, function) for each in variables)
        words = [word for word in function.split(".") if not word.isdigit()]
        wish = _RESULT_NAMES.get(function) or (words[-1] if words else "x")
        self._names[variables] = self._new_name(wish)
        return self._names[variables]

    def _new_name(self, wish: str) -> str:
        self._taken.add(name := unused_name(wish, self._taken))
        return name
