"""Turning an exported graph into operations of `polymp.ops`, inside the calls of its layers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from polymp.porting.capture.emitter import NoRule, check_dtypes
from polymp.porting.capture.graph import Operation, Variable, leaves, mapped
from polymp.porting.capture.nesting import Nesting
from polymp.porting.capture.refusals import ON_VALUES, NotPortable, Problem
from polymp.porting.program import INCREMENT
from polymp_torch.capture import private
from polymp_torch.capture.aliases import Cell, View, view_cell, written_back
from polymp_torch.capture.decomposing import decomposed, operator_name
from polymp_torch.capture.emitter import SYMBOLIC, Emitter, described, plain
from polymp_torch.capture.lines import line_of_node
from polymp_torch.capture.marks import MARK, Mark
from polymp_torch.capture.rules import RULES

_REGIONS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
_CHECKS = ("_assert", "sym_constrain_range", "_functional_assert", "_print", "_record_function")
_DEEPEST_DECOMPOSITION = 12
_NO_STATE = "Only a batch norm may change a buffer. Update it outside the model's forward."


class Lowering:
    """Walks the graphs of one export. What it cannot lower becomes an operation with a problem."""

    def __init__(self, nesting: Nesting, marks: Sequence[Mark], known_symbols: set[Any]) -> None:
        self._nesting, self._marks, self._known_symbols = nesting, marks, known_symbols
        self._cells: dict[Node, Cell] = {}
        self._node: Any = None
        """The node of the export that is being lowered, and not one of its decomposition."""
        self._depth = 0
        self.unknown_sizes: dict[Any, Operation] = {}
        """The operation behind each symbol that depends on a tensor's values."""

    def run(self, module: GraphModule, inputs: Sequence[Cell]) -> Any:
        """Lower a graph for these inputs, and return its outputs."""
        self._cells.update(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self._cells[node] = Cell(self._attribute(operator.attrgetter(node.target)(module)))
            elif node.op == "call_function":
                self._node = self._node if self._depth else node
                self._lower(node)
        return self._read(module.graph.output_node().args[0])

    def _attribute(self, value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        constant = described(value)
        constant.stored = "", value
        return constant

    def _read(self, value: Any) -> Any:
        return mapped(lambda x: self._cells[x].read() if isinstance(x, Node) else plain(x), value)

    def _lower(self, node: Node) -> None:
        name, value = operator_name(node.target), node.meta.get("val")
        if node.target is MARK:
            self._mark(*node.args)
        elif isinstance(value, (*SYMBOLIC, int, float)):
            self._cells[node] = Cell(plain(value))
            if self._new_symbols(value):
                self._refuse(
                    NotPortable("Reading a tensor's value, as by .item()", ON_VALUES), value
                )
        elif self._nesting.is_in_stock_layer or name.startswith(_CHECKS):
            self._cells[node] = Cell(None)
        elif node.target is operator.getitem:
            self._cells[node] = self._item(self._cells[node.args[0]], node.args[1])
        elif name in _REGIONS:
            self._cells[node] = Cell(self._region(node, name))
        elif _changes_first_argument(node):
            self._cells[node] = self._change(node)
        elif _is_view(node):
            put = functools.partial(self._written_back, node)
            source = View(self._cells[node.args[0]], functools.partial(self._computed, node), put)
            self._cells[node] = view_cell(source.take(), source)
        else:
            self._cells[node] = Cell(self._computed(node))

    def _mark(self, nodes: Sequence[Node], number: int) -> None:
        mark, tensors = self._marks[number], self._read(nodes)
        if mark.is_start:
            self._nesting.begin(mark.layer, zip(mark.labels, tensors, strict=True))
        elif replaced := self._nesting.end(tensors, [described(x.meta["val"]) for x in nodes]):
            cell = self._cells[nodes[0]]
            self._cells[nodes[0]] = Cell(replaced, cell.source, cell.base.changes)

    def _item(self, items: Cell, index: int) -> Cell:
        def put(item: Any) -> Any:
            return (*items.read()[:index], item, *items.read()[index + 1 :])

        source = View(items, lambda: items.read()[index], put)
        return view_cell(source.take(), source)

    def _region(self, node: Node, name: str) -> Any:
        """Inline a `no_grad` or `autocast` block. No gradient may leave the former."""
        count = 1 if name == "wrap_with_set_grad_enabled" else 4
        (*settings, body), inputs = node.args[: count + 1], node.args[count + 1 :]
        if count == 4 and settings[2] and settings[1] != torch.float32:
            way_out = "Remove it, and choose the precision in Trainer or PrecisionWrapper."
            self._refuse(NotPortable("torch.autocast", way_out), None, has_effect=True)
        results = self.run(self._cells[body].value, [self._cells[each] for each in inputs])
        if count == 4 or settings[0]:
            return results
        emit = Emitter(self._nesting.call)
        return mapped(
            lambda x: (
                emit.detach(x, into=Variable(x.shape, x.dtype))
                if isinstance(x, Variable) and "float" in x.dtype
                else x
            ),
            results,
        )

    def _change(self, node: Node) -> Cell:
        changed, name = self._cells[node.args[0]], operator_name(node.target)
        held = changed.base.value
        if torch.Tag.inplace_view in node.target.tags:  # such as unsqueeze_, which changes no value
            return Cell(self._computed(node))
        if not changed.base.is_models_own:
            changed.write(self._computed(node))
        elif (name, held.dtype, held.shape, node.args[1:]) == ("add", "int64", (), (1,)):
            counting = Operation(INCREMENT, (held,), {}, (), has_effect=True)
            Emitter(self._nesting.call).append(counting)
        else:
            self._refuse(NotPortable(f"A change to {held.stored[0]}", _NO_STATE), None, True)
        return changed

    def _written_back(self, node: Node, part: Any) -> Variable:
        whole, *args = self._arguments(node).values()
        try:
            emit = Emitter(self._nesting.call)
            result = written_back(emit, operator_name(node.target), whole, part, *args)
        except NotPortable as error:
            return self._refuse(error, node.args[0].meta["val"])
        result.shape, result.dtype = whole.shape, whole.dtype
        return result

    def _arguments(self, node: Node) -> dict[str, Any]:
        declared = private.schema_of(node.target).arguments
        given = dict(zip((each.name for each in declared), node.args, strict=False)) | node.kwargs
        return {
            each.name: self._read(given.get(each.name, each.default_value)) for each in declared
        }

    def _computed(self, node: Node) -> Any:
        name, value = operator_name(node.target), node.meta.get("val")
        expected = described(value)
        try:
            if self._new_symbols(value):
                raise NotPortable(f"{name}, whose size depends on values", ON_VALUES)
            if (schema := private.schema_of(node.target)) is None:
                raise NotPortable(f"torch.{name}", ON_VALUES)
            check_dtypes(expected)
            emit = Emitter(self._nesting.call, expected, schema)
            emit.arguments = self._arguments(node)
            result = self._by_rule(node, name, emit)
        except NotPortable as error:
            return self._refuse(error, value)
        for variable, known in zip(leaves(result), leaves(expected), strict=False):
            if isinstance(variable, Variable) and not (variable.dtype and variable.shape):
                variable.shape, variable.dtype = known.shape, known.dtype
            if isinstance(variable, Variable) and not variable.maker and variable is known:
                self._unlowered(NotPortable(f"The further results of {name}"), variable)
        return result

    def _by_rule(self, node: Node, name: str, emit: Emitter) -> Any:
        try:
            if node.target.namespace not in ("aten", "prims", "polymp", "transformers"):
                raise NoRule
            if name in RULES:
                return RULES[name](emit, *emit.arguments.values())
            return emit.alike(name)
        except NoRule:
            found = decomposed(node) if self._depth < _DEEPEST_DECOMPOSITION else None
        if found is None:
            raise NotPortable(f"The operator {self._node.target}")
        self._depth += 1
        try:
            return self.run(found, [Cell(self._read(each)) for each in node.all_input_nodes])
        finally:
            self._depth -= 1

    def _new_symbols(self, value: Any) -> set[Any]:
        sizes = leaves(mapped(lambda x: plain(x.shape if torch.is_tensor(x) else x), value))
        symbols = {symbol for size in sizes for symbol in getattr(size, "free_symbols", ())}
        return symbols - self._known_symbols - self.unknown_sizes.keys()

    def _refuse(self, error: NotPortable, value: Any, has_effect: bool = False) -> Any:
        operation = self._unlowered(error, described(value))
        operation.has_effect = has_effect
        self.unknown_sizes |= dict.fromkeys(self._new_symbols(value), operation)
        return operation.target

    def _unlowered(self, error: NotPortable, target: Any) -> Operation:
        problem = Problem(error.what, error.way_out, self._nesting.label, line_of_node(self._node))
        # It keeps its operands alive, so that the problems behind them are reported too.
        operands = tuple(self._cells[each].value for each in self._node.all_input_nodes)
        operation = Operation("", operands, {}, target, problem=problem)
        Emitter(self._nesting.call).append(operation)
        return operation


def _changes_first_argument(node: Node) -> bool:
    schema = private.schema_of(node.target)
    alias = schema and schema.arguments and schema.arguments[0].alias_info
    return bool(alias and alias.is_write and isinstance(node.args[0], Node))


def _is_view(node: Node) -> bool:
    """Whether the result shares the first argument's memory, as that of `reshape` only may."""
    first = node.args[0].meta.get("val") if node.args and isinstance(node.args[0], Node) else None
    result = next(leaves(node.meta.get("val")), None)
    is_pair = torch.is_tensor(first) and torch.is_tensor(result) and private.schema_of(node.target)
    return bool(is_pair) and private.share_memory(first, result)
