"""Running a model on a static graph, and lowering what it did there."""

from __future__ import annotations

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import paddle
from paddle.nn import functional
from paddle.pir import Value

from polymp.errors import SetupError
from polymp.porting.capture.example import Example, Inputs, named_arguments, pattern_of, unused_name
from polymp.porting.capture.graph import Call, TracedCall, Variable, needed_for
from polymp.porting.capture.nesting import Nesting
from polymp.porting.capture.refusals import (
    HostGenerators,
    NotPortable,
    Problem,
    first_line,
    layer_label,
    line_of_error,
    refusal,
)
from polymp.porting.capture.sizes import Number, computed, dims_in, spelled, truncated
from polymp.porting.capture.tensors import ModelTensors, layer_names
from polymp.porting.capture.tracer import NeedsFixedSizes
from polymp.porting.program import Formula, Name, Size
from polymp.support.tree import tree_leaves
from polymp_paddle.capture import private
from polymp_paddle.capture.shapes import Shapes
from polymp_paddle.pir.emitter import Reformed
from polymp_paddle.pir.folding import Numbers
from polymp_paddle.pir.lowering import Lowering
from polymp_paddle.pir.operators import FREE, Operator

_NOT_STATIC = (
    "The model must run on a static graph, whose tensors have no values. Keep to Paddle's "
    "operators there, with no .numpy(), set_value, PyLayer or hook on a tensor."
)
_IN_PLACE = [
    name for name, each in vars(Value).items() if name[0] != "_" == name[-1] and callable(each)
]
_call_layer, _pad, _stop_gradient = paddle.nn.Layer.__call__, functional.pad, Value.stop_gradient


class Recording:
    """One run. What is not an operator is kept as an event, for when the lowering gets there."""

    def __init__(self, example: Example, tensors: ModelTensors, stock: Collection[Any]) -> None:
        self._example, self._tensors, self._stock = example, tensors, stock
        self._program, self._names = paddle.static.Program(), layer_names(example.model)
        self._root = Call(example.model, "", [])
        self._lowering = Lowering(Nesting(self._root, stock))
        self._events: dict[int, list[Callable[[], object]]] = defaultdict(list)
        self._stand_ins: dict[int, Operator] = {}
        self._running, self._generators = [example.model], HostGenerators()
        self._conditions: list[Formula] = []
        self.shapes = Shapes(lambda x, answer: self._later(self._require, x.hash(), answer))

    def trace(self, inputs: Inputs, free: Collection[tuple[str, int]]) -> TracedCall:
        outputs: dict[str, int] = {}
        stored: dict[int, paddle.Tensor] = {}

        def add_output(where: str, x: Any) -> Name:
            outputs[name := unused_name(where, outputs)] = paddle.assign(x).hash()
            return Name(name)

        try:
            with warnings.catch_warnings(), private.static_graph(self._program, stored):
                warnings.simplefilter("ignore")
                given = {name: self._input(name, x, free) for name, x in inputs.items()}
                with private.patched(*self._changes()):
                    result = self._example.call(given)
                pattern = pattern_of(result, "result", add_output, Value)
        except SetupError:
            raise
        except Exception as error:  # the model's own code runs, and may raise anything
            cause = (
                error
                if isinstance(error, NotPortable)
                else NotPortable(first_line(error), _NOT_STATIC)
            )
            problem = Problem(cause.what, cause.way_out, self._label, line_of_error(error))
            raise NeedsFixedSizes(str(refusal([problem]))) from error
        self._generators.check(self._label)
        for key, tensor in stored.items():
            self._add_stored(key, tensor)
        self._lower()
        lowering, root = self._lowering, self._root
        root.results = [lowering.emit.tensor(lowering.values[key]) for key in outputs.values()]
        root.keep(needed_for(root.results, root).__contains__)
        return TracedCall(
            root, dict(zip(outputs, root.results, strict=True)), pattern, self._conditions
        )

    @property
    def _label(self) -> str:
        return layer_label(self._names[self._running[-1]], self._running[-1])

    def _input(self, name: str, x: Any, free: Collection[tuple[str, int]]) -> Value:
        sizes = [FREE if (name, dim) in free else size for dim, size in enumerate(x.shape)]
        value = paddle.static.data(name, sizes, x.dtype)
        value.stop_gradient = not x.is_floating_point()
        variable = private.result_of(value).variable()
        self._root.arguments.append((name, variable))
        self._lowering.add_source(value.hash(), variable, x.is_floating_point())
        return value

    def _add_stored(self, key: int, tensor: Any) -> None:
        entry, dtype = self._tensors.entries.get(id(tensor)), str(tensor.dtype).rpartition(".")[2]
        shape, name = (entry.shape, entry.name) if entry else (tuple(tensor.shape), "")
        value: Any = Variable(shape, dtype, stored=(name, tensor))
        if entry and (entry.layer_form.transposed or entry.layer_form.flattened):
            value = Reformed(value, entry.layer_form.transposed)
        self._lowering.add_source(key, value, bool(entry and entry.slot.is_parameter))

    def _lower(self) -> None:
        for operation in self._program.global_block().ops:
            if (operator := self._stand_ins.get(operation.id())) is None:
                operator = private.operator_of(operation)
            if operator.name not in ("data", "builtin.parameter"):
                self._lowering.lower(operator)
            for event in self._events[operation.id()]:
                event()

    def _later(self, event: Callable[..., object], *args: Any) -> None:
        self._events[private.last_operator(self._program)].append(functools.partial(event, *args))

    def _changes(self) -> Iterator[tuple[object, str, object]]:
        """Make values behave like eager tensors, where a graph would silently differ."""

        def stop_gradient(x: Value, stops: bool) -> None:
            if stops:  # the flag itself would cut the earlier uses too
                self._later(self._lowering.stop_gradient, x.hash())
            else:
                _stop_gradient.__set__(x, False)

        def in_place(x: Value, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = method(x, *args, **kwargs)
            if isinstance(result, Value) and not result.is_same(x):
                operator = private.operator_of(result.get_defining_op())
                self._later(self._overwrite, x.hash(), result.hash(), operator)
            return result

        yield from self.shapes.static_changes()
        yield paddle.nn.Layer, "__call__", lambda *args, **kwargs: self._call(*args, **kwargs)
        yield functional, "pad", self._pad
        yield Value, "stop_gradient", property(_stop_gradient.__get__, stop_gradient)
        yield Value, "item", lambda x: x.detach().reshape([])
        for name in _IN_PLACE:
            yield Value, name, functools.partialmethod(in_place, vars(Value)[name])

    def _call(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if layer not in self._names or layer is self._example.model:
            return _call_layer(layer, *args, **kwargs)
        if layer in self._stock:  # its input may be a constant, which is not on the graph yet
            args = tuple(x if isinstance(x, Value) else paddle.assign(x) for x in args)
        try:
            named = named_arguments(layer.forward, args, kwargs)
        except (TypeError, ValueError):  # a hook of the user's may yet change the arguments
            named = {"x": args, **kwargs}
        given = [(key, x.hash()) for key, each in named.items() for x in _values_in(each)]
        self._later(self._begin, layer, given)
        self._generators.check(self._label)
        self._running.append(layer)
        result = _call_layer(layer, *args, **kwargs)
        self._generators.check(self._label)
        self._running.pop()
        if isinstance(result, Value) and any(result.hash() == key for _, key in given):
            result = paddle.assign(result)  # or the call would leave no trace
        self._later(self._end, _values_in(result))
        return result

    def _begin(self, layer: Any, given: list[tuple[str, int]]) -> None:
        values = [(label, self._lowering.values[key]) for label, key in given]
        if layer in self._stock:
            values = [(label, self._lowering.emit.tensor(x)) for label, x in values]
        self._lowering.nesting.begin(
            layer, [each for each in values if isinstance(each[1], Variable)]
        )

    def _end(self, returned: list[Value]) -> None:
        lowering, results = self._lowering, [*map(private.result_of, returned)]
        if not lowering.nesting.is_in_stock_layer:
            results = [x for x in results if isinstance(lowering.values.get(x.id), Variable)]
        variables: list[Any] = [lowering.values.get(each.id) for each in results]
        if new := lowering.nesting.end(variables, [each.variable() for each in results]):
            lowering.bind(results[0], new)

    def _overwrite(self, old: int, new: int, operator: Operator) -> None:
        if not self._lowering.nesting.is_in_stock_layer:
            self._lowering.overwrite(old, new, operator)

    def _require(self, key: int, answer: Number) -> None:
        if self._lowering.nesting.is_in_stock_layer:
            return
        if not isinstance(numbers := self._lowering.values[key], Numbers):
            raise NeedsFixedSizes(
                "The model cannot be ported: it chooses by a size that it changes."
            )
        number = numbers.values.item()
        if isinstance(answer, bool):
            condition = (
                number
                if answer and numbers.dtype == "bool"
                else computed("!=" if answer else "==", number, 0)
            )
        else:
            condition = computed(
                "==", truncated(number) if isinstance(answer, int) else number, answer
            )
        inputs = {variable: name for name, variable in self._root.arguments}
        if (dims := [*dims_in(condition)]) and all(each.variable in inputs for each in dims):
            self._conditions.append(
                spelled(condition, lambda x: Size(inputs[x.variable], x.dim), Formula)
            )
        elif dims:
            self._lowering.emit.require(condition, "")

    def _pad(
        self,
        x: Any,
        pad: Any,
        mode: str = "constant",
        value: float = 0.0,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """PIR's `pad` has its widths as an attribute, so they could not be formulas."""
        if not isinstance(pad, (list, tuple)) or not _values_in(pad):
            return _pad(x, pad, mode, value, *args, **kwargs)
        widths = [
            n.astype("int32").reshape([]) if isinstance(n, Value) else paddle.full([], n, "int32")
            for n in pad
        ]
        if mode != "constant" or len(pad) != 2 * x.ndim:
            return _pad(x, paddle.stack(widths), mode, value, *args, **kwargs)
        if not kwargs.get("pad_from_left_axis", True):
            raise NotPortable("Padding by sizes from the last axis")
        sizes = private.static_shape(x)
        for at, width in enumerate(pad):
            is_free = isinstance(width, Value) or sizes[at // 2] == FREE
            sizes[at // 2] = FREE if is_free else sizes[at // 2] + width
        operands = x, paddle.full([], value, "float64"), paddle.stack(widths)
        result = paddle.empty([operands[2].sum() if n == FREE else n for n in sizes], x.dtype)
        result.stop_gradient = False
        results = [replace(private.result_of(result), stops_gradient=not paddle.is_grad_enabled())]
        operator = Operator("pad", {}, [each.hash() for each in operands], results)
        self._stand_ins[result.get_defining_op().id()] = operator
        return result


def _values_in(tree: Any) -> list[Value]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Value)]
