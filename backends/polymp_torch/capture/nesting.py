"""Following the marks of an export, to know in which call of which layer an operator lies."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from polymp_torch.capture.emitter import Emitter
from polymp_torch.capture.graph import PASS, Call, Operation, Variable
from polymp_torch.capture.marks import Mark
from polymp_torch.capture.refusals import layer_label


class Nesting:
    def __init__(
        self, root: Call, marks: Sequence[Mark], stock: Collection[torch.nn.Module]
    ) -> None:
        self._marks, self._stock = marks, stock
        self._names = {layer: name for name, layer in root.layer.named_modules()}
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

    def pass_mark(
        self, number: int, tensors: Sequence[Variable], shapes: Sequence[Variable]
    ) -> Variable | None:
        """Begin or end a call. Return what the layer's single result is from now on, if new.

        `shapes` has a new variable like each of the mark's tensors.
        """
        mark = self._marks[number]
        if mark.is_start:
            self._begin(mark, tensors)
            return None
        ended = self._open.pop()
        if ended is self.call:
            return None
        if ended.layer in self._stock:
            self.call.items.pop()
            counts = ended.layer.training and any(True for _ in ended.layer.buffers())
            operands = (ended.arguments[0][1],)
            operation = Operation(ended.path, operands, {}, shapes[0], True, has_effect=counts)
            return Emitter(self.call).append(operation)
        ended.results = list(tensors)
        if len(tensors) == 1 and any(tensors[0] is given for _, given in ended.arguments):
            ended.results = [Emitter(ended).append(Operation(PASS, (tensors[0],), {}, shapes[0]))]
            return shapes[0]
        return None

    def _begin(self, mark: Mark, tensors: Sequence[Variable]) -> None:
        caller = self.call
        paths = [name for name, layer in caller.layer.named_modules() if layer is mark.layer]
        if not paths or not paths[0]:  # no layer of the caller's, so its operators become those
            self._open.append(caller)
            return
        call = Call(mark.layer, paths[0], list(zip(mark.labels, tensors, strict=True)))
        caller.items.append(call)
        self._open.append(call)
