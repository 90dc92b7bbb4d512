"""One mode of a model, lowered, and without what its results do not need."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from polymp.porting.program import Value
from polymp_torch.capture import private
from polymp_torch.capture.aliases import Cell
from polymp_torch.capture.emitter import described
from polymp_torch.capture.exporting import Exported
from polymp_torch.capture.graph import Call, Operation, Variable
from polymp_torch.capture.lowering import Lowering
from polymp_torch.capture.nesting import Nesting
from polymp_torch.capture.refusals import Problem


@dataclass(frozen=True)
class TracedCall:
    root: Call
    """The call of the model, whose arguments are its inputs."""
    outputs: dict[str, Variable]
    result: Value
    """The containers around the `outputs`."""
    guards: list[private.Guard]

    @property
    def problems(self) -> list[Problem]:
        return [each.problem for each in self.root.operations() if each.problem]


def trace_of(
    model: torch.nn.Module,
    exported: Exported,
    input_names: Collection[str],
    stock: Collection[torch.nn.Module],
) -> TracedCall:
    placeholders = exported.module.graph.find_nodes(op="placeholder")
    variables = [described(node.meta["val"]) for node in placeholders]
    for node, variable in zip(placeholders, variables, strict=True):
        variable.stored = exported.stored.get(node.name)
    inputs = [variable for variable in variables if variable.stored is None]
    root = Call(model, "", list(zip(input_names, inputs, strict=True)))
    symbols = {s for x in inputs for size in x.shape for s in getattr(size, "free_symbols", ())}
    lowering = Lowering(Nesting(root, exported.marks, stock), symbols)
    cells = [Cell(each, is_models_own=each.stored is not None) for each in variables]
    root.results = list(lowering.run(exported.module, cells))
    root.keep(_needed(root, lowering.unknown_sizes).__contains__)
    # Decompositions add guards too, so these are read last.
    guards = private.guards_of(placeholders[-1].meta["val"])
    on_inputs = [guard for guard in guards if guard.condition.free_symbols <= symbols]
    outputs = dict(zip(exported.outputs, root.results, strict=True))
    return TracedCall(root, outputs, exported.result, on_inputs)


def _needed(root: Call, unknown_sizes: Mapping[Any, Operation]) -> set[Operation]:
    needed = {variable.maker for variable in root.results if variable.maker}
    for operation in reversed(list(root.operations())):
        if operation.has_effect or operation in needed:
            needed |= {operation, *(each.maker for each in operation.reads if each.maker)}
            symbols = [s for x in operation.operands for s in getattr(x, "free_symbols", ())]
            needed |= {unknown_sizes[symbol] for symbol in symbols if symbol in unknown_sizes}
    return needed
