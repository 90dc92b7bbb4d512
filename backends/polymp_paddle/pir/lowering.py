"""Turning PIR operators into operations of `polymp.ops`, inside the calls of their layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polymp.porting.capture.emitter import NoRule, check_dtypes
from polymp.porting.capture.graph import Operation, Variable, leaves
from polymp.porting.capture.nesting import Nesting
from polymp.porting.capture.refusals import ON_VALUES, NotPortable, Problem, first_line
from polymp_paddle.pir.emitter import Emitter, Reformed
from polymp_paddle.pir.folding import folded
from polymp_paddle.pir.operators import Operator, Result
from polymp_paddle.pir.rules import RULES, apply

_NO_STATE = "Only a batch norm may change a buffer. Update it outside the model's forward."
# By the position of the input that it overwrites, or None if that does not change.
_IN_PLACE = {"assign_out_": 1, "batch_norm_": None, "sync_batch_norm_": None, "share_data_": None}
_CONTROL_FLOW = ("if", "while", "pylayer", "select_input")


class Lowering:
    """What it cannot lower becomes an operation with a problem, which matters if that is used."""

    def __init__(self, nesting: Nesting) -> None:
        self.nesting = nesting
        self.values: dict[int | None, Any] = {None: None}
        """A variable, `Numbers`, a `Reformed` weight or a list of those, by the result's id."""
        self._has_gradient: dict[Variable, bool] = {}
        self._described: set[Variable] = set()

    @property
    def emit(self) -> Emitter:
        return Emitter(self.nesting.call)

    def add_source(self, key: int, value: Any, has_gradient: bool) -> None:
        """Give an input or a stored tensor."""
        self.values[key] = value
        if isinstance(variable := value.stored if isinstance(value, Reformed) else value, Variable):
            self._has_gradient[variable] = has_gradient
            self._described.add(variable)

    def lower(self, operator: Operator) -> None:
        if self.nesting.is_in_stock_layer or not operator.results:
            return
        operands = [self.values[key] for key in operator.inputs]
        try:
            found = self._computed(operator, operands)
        except NotPortable as error:
            found = self._refused(operator, operands, error)
        for result, value in zip(operator.results, found, strict=False):
            self.bind(result, value)
        for result in operator.results[len(found) :]:
            further = NotPortable(f"The further results of {operator.name}")
            self.bind(result, self._refused(operator, operands, further, [result])[0])
        if (
            at := _IN_PLACE.get(operator.name, 0 if operator.name[-1] == "_" else None)
        ) is not None:
            self.overwrite(operator.inputs[at], operator.results[0].id, operator)

    def bind(self, result: Result, value: Any) -> None:
        if isinstance(value, Variable) and value not in self._described:
            self._described.add(result.variable(value))
        self.values[result.id] = value
        if result.stops_gradient:
            self.stop_gradient(result.id)

    def overwrite(self, key: int | None, new: int, operator: Operator) -> None:
        """Let later operators read a new value in the place of an old one."""
        old = self.values[key]
        old = old.stored if isinstance(old, Reformed) else old
        if isinstance(old, Variable) and old.stored and old.stored[0]:
            error = NotPortable(f"A change to {old.stored[0]}", _NO_STATE)
            self._refused(operator, [], error, [Result(0)])[0].maker.has_effect = True
        self.values[key] = self.values[new]

    def stop_gradient(self, key: int) -> None:
        """PIR has only a flag for this, which also spreads to where it means nothing."""
        value = self.values.get(key)
        if isinstance(value, Reformed) or (isinstance(value, Variable) and self._carries(value)):
            x = self.emit.tensor(value)
            self.values[key] = self.emit.detach(x, into=Variable(x.shape, x.dtype))
            self._described.add(self.values[key])

    def _carries(self, x: Variable) -> bool:
        """Whether a gradient would flow back from here to a weight or an input."""
        if x not in self._has_gradient:
            maker = x.maker if not x.dtype or "float" in x.dtype else None
            flows = maker and maker.function != "detach"
            self._has_gradient[x] = bool(
                maker and flows and (maker.is_layer or any(map(self._carries, maker.reads)))
            )
        return self._has_gradient[x]

    def _computed(self, operator: Operator, operands: list[Any]) -> Sequence[Any]:
        name, emit = (
            operator.name.removesuffix("_"),
            Emitter(self.nesting.call, operator.results[0]),
        )
        if (numbers := folded(operator, operands)) is not None:
            return [numbers]
        if name.startswith("builtin.") and isinstance(operands[0], Variable):
            return operands[:1] * len(operator.results)  # the list of an operator with a problem
        if name in _CONTROL_FLOW:
            raise NotPortable(f"The operator {name}", ON_VALUES)
        if name not in RULES:
            raise NotPortable(f"The operator {name}")
        check_dtypes(operator.results[0].variable())
        try:
            found = apply(name, emit, operands, operator.attributes)
        except NoRule:
            raise NotPortable(f"The operator {name}, with these settings") from None
        except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
            raise NotPortable(f"The operator {name}, used so ({first_line(error)})") from error
        found = found if isinstance(found, tuple) else (found,)
        for each in leaves(found):  # in order, so that the search for a gradient stays shallow
            if isinstance(each, Variable) and (each.dtype or "float" in emit.result.dtype):
                self._carries(each)
        return found

    def _refused(
        self,
        operator: Operator,
        operands: list[Any],
        error: NotPortable,
        results: Sequence[Result] = (),
    ) -> list[Any]:
        problem = Problem(
            error.what, error.way_out, self.nesting.label, operator.line() if not results else ""
        )
        targets = tuple(each.variable() for each in results or operator.results)
        # It keeps its operands alive, so that the problems behind them are reported too.
        kept = tuple(each for each in leaves(operands) if isinstance(each, Variable))
        self.emit.append(Operation("", kept, {}, targets, problem=problem))
        return list(targets)
