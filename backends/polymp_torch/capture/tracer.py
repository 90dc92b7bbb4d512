"""PyTorch's part of a capture."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from polymp.porting.capture.example import Inputs
from polymp.porting.capture.graph import Call, Operation, TracedCall, needed_for
from polymp.porting.capture.nesting import Nesting
from polymp.porting.capture.tensors import ModelTensors
from polymp.porting.capture.tracer import Tracer
from polymp_torch.capture import formulas, private
from polymp_torch.capture.aliases import Cell
from polymp_torch.capture.conditions import conditions_of
from polymp_torch.capture.emitter import described
from polymp_torch.capture.exporting import export
from polymp_torch.capture.lowering import Lowering
from polymp_torch.capture.same_draws import SameDraws
from polymp_torch.capture.stock import stock_form


class TorchTracer(Tracer):
    lost_values = (
        "Export records neither Python's own state and random numbers, nor a choice that the code "
        "makes because it is being exported. Compute the layer from its inputs and tensors alone."
    )
    lost_gradients = (
        "Export records neither the backward of a torch.autograd.Function nor a hook on a tensor. "
        "Write the layer with plain operators and detach(), as in x + (x.round() - x).detach()."
    )
    assumes_no_ones = True
    stock_form = staticmethod(stock_form)

    def __init__(self, model: Any, args: Sequence[object], kwargs: dict[str, object]) -> None:
        super().__init__(private.uncompiled(model), args, kwargs)

    def trace(self, inputs: Inputs, tensors: ModelTensors, stock: Collection[Any]) -> TracedCall:
        exported = export(self.example, inputs)
        placeholders = exported.module.graph.find_nodes(op="placeholder")
        variables = [described(node.meta["val"]) for node in placeholders]
        for node, variable in zip(placeholders, variables, strict=True):
            variable.stored = exported.stored.get(node.name)
        given = [variable for variable in variables if variable.stored is None]
        root = Call(self.example.model, "", list(zip(inputs, given, strict=True)))
        symbols = {symbol for x in given for size in x.shape for symbol in _symbols(size)}
        lowering = Lowering(Nesting(root, stock), exported.marks, symbols)
        cells = [Cell(each, is_models_own=each.stored is not None) for each in variables]
        root.results = list(lowering.run(exported.module, cells))

        def behind(operand: Any) -> list[Operation]:
            return [lowering.unknown_sizes[each] for each in _symbols(operand) - symbols]

        root.keep(needed_for(root.results, root, behind=behind).__contains__)
        # Decompositions add guards too, so these are read last.
        guards = private.guards_of(placeholders[-1].meta["val"])
        on_inputs = [guard for guard in guards if guard.condition.free_symbols <= symbols]
        outputs = dict(zip(exported.outputs, root.results, strict=True))
        conditions = list(conditions_of(root, on_inputs))
        return TracedCall(root, outputs, exported.result, conditions, formulas.spell)

    def container(self, layer: Any) -> Literal["list", "dict"] | None:
        if isinstance(layer, (torch.nn.ModuleList, torch.nn.Sequential)):
            return "list"
        return "dict" if isinstance(layer, torch.nn.ModuleDict) else None

    @contextlib.contextmanager
    def comparing(self, training: bool, in_float64: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # Under no_grad, TransformerEncoder's fast path would put zeros in place of padding.
            attention = torch.backends.mha
            stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
            attention.set_fastpath_enabled(False)
            if training:  # fused attention would draw its dropout mask inside the kernel
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if in_float64:
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float64)
                stack.enter_context(_Widening())
            with SameDraws():
                yield

    def gradients(self, ends: Any, weights: Any, sources: Any) -> list[torch.Tensor | None]:
        found = torch.autograd.grad(ends, sources, weights, allow_unused=True)
        return [None if each is None else each.to_dense() for each in found]


class _Widening(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def wide(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(wide, args), **{k: wide(x) for k, x in (kwargs or {}).items()})


def _symbols(size: Any) -> set[Any]:
    return getattr(size, "free_symbols", set())
