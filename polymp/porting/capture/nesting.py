"""Knowing in which call of which layer an operator lies."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from polymp.interfaces.types import Module
from polymp.native import walking
from polymp.porting.capture.emitter import Emitter
from polymp.porting.capture.graph import PASS, Call, Operation, Variable
from polymp.porting.capture.refusals import layer_label
from polymp.porting.capture.tensors import layer_names, named_layers


class Nesting:
    def __init__(self, root: Call, stock: Collection[Module] = ()) -> None:
        self._stock, self._names = stock, layer_names(root.layer)
        self._open = [root]

    @property
    def call(self) -> Call:
        return self._open[-1]

    @property
    def label(self) -> str:
        return layer_label(self._names[self.call.layer], self.call.layer)

    @property
    def is_in_stock_layer(self) -> bool:
        """Such a layer's operators are not lowered, since `polymp.nn` has its own."""
        return self.call.layer in self._stock

    def begin(self, layer: Module, arguments: Iterable[tuple[str, Variable]]) -> None:
        call = caller = self.call
        # Of a layer that the caller does not hold, the operators become the caller's.
        if path := next((n for n, each in named_layers(caller.layer) if each is layer), ""):
            caller.items.append(call := Call(layer, path, list(arguments)))
        self._open.append(call)

    def end(self, tensors: Sequence[Variable], shapes: Sequence[Variable]) -> Variable | None:
        """End a call. Return what the layer's single result is from now on, if that is new.

        `shapes` has a new variable like each of the `tensors` that the layer returned.
        """
        ended = self._open.pop()
        if ended is self.call:
            return None
        if ended.layer in self._stock:
            self.call.items.pop()
            counts = ended.layer.training and bool(walking.slots(ended.layer, parameters=False))
            operands = (ended.arguments[0][1],)
            operation = Operation(ended.path, operands, {}, shapes[0], True, has_effect=counts)
            Emitter(self.call).append(operation)
            return shapes[0]
        ended.results = list(tensors)
        if len(tensors) == 1 and any(tensors[0] is given for _, given in ended.arguments):
            ended.results = [Emitter(ended).append(Operation(PASS, (tensors[0],), {}, shapes[0]))]
            return shapes[0]
        return None
