"""Compiling layers with Inductor, and replaying a step as a CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from polymp.errors import PolympError
from polymp.interfaces.compiler import Compiler, DeviceSettings, NotCompilable, TensorFunction
from polymp.interfaces.kernels import OptimizerUpdate
from polymp_torch import private, private_compiler, tracing

# Without these, dropout would draw other masks than eager code, and a cast to half precision and
# back would be dropped: emulated precision would silently be float32.
_SAME_AS_EAGER = {"fallback_random": True, "emulate_precision_casts": True}
_CAPTURE_FAILED = (
    "CUDA could not capture the step: {}. One cause is a loss or an output that was computed with "
    "gradients before training, and is still held. Delete it, or pass replay=False."
)


class TorchCompiler(Compiler):
    def new_program(self, weights: int, free_dims: Sequence[int | None]) -> InductorProgram:
        options = _SAME_AS_EAGER | private_compiler.recomputing_from_inputs(weights)
        return InductorProgram(options, free_dims)

    def describe(self, tensor: torch.Tensor, free_dim: int | None) -> tuple[object, ...]:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise NotCompilable("it takes a sparse or nested tensor")
        shape, strides = list(tensor.shape), tensor.stride()
        if free_dim is not None and shape[free_dim] > 1:  # Dynamo makes a size of 1 a constant
            shape[free_dim], strides = None, tensor.is_contiguous()
        return type(tensor), tuple(shape), strides, tensor.dtype, tensor.requires_grad

    def duplicate(self, tensor: torch.Tensor) -> torch.Tensor:
        shape, strides = tensor.shape, tensor.stride()
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        memory = tensor.detach().as_strided([span if tensor.numel() else 0], [1]).clone()
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(memory.as_strided(shape, strides), tensor.requires_grad)
        copy = memory.as_strided(shape, strides).detach().requires_grad_(tensor.requires_grad)
        # A layer may change its input in place, which autograd forbids for a leaf.
        return _NotALeaf.apply(copy) if tensor.requires_grad and torch.is_grad_enabled() else copy

    def gradients(
        self,
        outputs: Sequence[torch.Tensor],
        output_gradients: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor],
    ) -> Sequence[torch.Tensor | None]:
        try:
            found = torch.autograd.grad(outputs, inputs, output_gradients, allow_unused=True)
        except RuntimeError as error:
            if "use_reentrant=True" not in str(error):
                raise
            raise NotCompilable(private_compiler.OWN_CHECKPOINT) from error
        return [each if each is None else each.to_dense() for each in found]

    def dependencies(self, output: torch.Tensor, inputs: Sequence[torch.Tensor]) -> set[int]:
        edges, pending = set(), [_edge(output)]
        while pending:
            if (edge := pending.pop()) and edge[0] and edge not in edges:
                edges.add(edge)
                pending += edge[0].next_functions
        return {n for n, each in enumerate(inputs) if _edge(each) in edges}

    def skip_unreached(
        self,
        outputs: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor],
        dependencies: Sequence[set[int]],
    ) -> None:
        edges = [_edge(each) for each in inputs]
        by_node: dict[Any, dict[int, set[int]]] = defaultdict(dict)
        for edge, needed in zip(map(_edge, outputs), dependencies, strict=True):
            if edge and edge not in edges and private_compiler.is_compiled_backward(edge[0]):
                by_node[edge[0]][edge[1]] = needed
        for node, by_output in by_node.items():
            sources = [edges.index(each) if each in edges else None for each in node.next_functions]
            node.register_hook(functools.partial(_drop_unreached, sources, by_output))

    def listing_operators(
        self, inputs: Sequence[torch.Tensor]
    ) -> AbstractContextManager[list[str]]:
        return private_compiler.OperatorList(inputs)

    def capture(self, step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            try:
                step()  # libraries set up a workspace for each stream, which a capture forbids
                with _forbidding_waits():  # they would break the capture
                    step()
            finally:
                torch.cuda.synchronize()
            result = _captured(step, graph, stream)

        def replay() -> torch.Tensor:
            graph.replay()
            return result

        return replay

    gradient_hooks = staticmethod(private.gradient_hooks)
    address = staticmethod(torch.Tensor.data_ptr)

    def adamw_(
        self,
        update: OptimizerUpdate,
        settings: DeviceSettings,
        betas: tuple[float, float],
        eps: float,
    ) -> None:
        private.adamw_on_device_(update, settings, betas, eps)


class InductorProgram:
    """Dynamo cannot follow polymp's Python, so it sees one opaque call.

    AOTAutograd then traces that call by running it, and Inductor gets plain tensor operators.
    """

    def __init__(self, options: dict[str, Any], free_dims: Sequence[int | None]) -> None:
        current: list[TensorFunction] = []

        @torch.compiler.allow_in_graph
        def opaque(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return tuple(current[-1](*inputs))

        def entry(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return opaque(*inputs)

        # Dynamo caches by code object, and allows each only a few entries.
        own = types.FunctionType(entry.__code__.replace(), globals(), closure=entry.__closure__)
        self._current = current
        self._free = [(number, dim) for number, dim in enumerate(free_dims) if dim is not None]
        self._compiled = torch.compile(own, fullgraph=True, dynamic=False, options=options)

    def __call__(
        self, function: TensorFunction, inputs: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        for number, dim in self._free:
            private_compiler.mark_dynamic(inputs[number], dim)
        self._current.append(function)
        try:
            with tracing.marked():
                return self._compiled(*inputs)
        except private_compiler.TRACING_ERRORS as error:
            raise NotCompilable(private_compiler.reason_for(error)) from error
        finally:
            self._current.pop()


def _edge(tensor: torch.Tensor) -> tuple[Any, int] | None:
    """Where a tensor's gradient goes, as in a node's `next_functions`."""
    return torch.autograd.graph.get_gradient_edge(tensor)[:2] if tensor.requires_grad else None


def _drop_unreached(
    sources: list[int | None], needed: dict[int, set[int]], gradients: Any, of_outputs: Any
) -> Any:
    used = [number for number, each in enumerate(of_outputs) if each is not None]
    if not needed.keys() >= set(used):  # a changed input, or the base of views, may need anything
        return None
    reached = {None}.union(*(needed[number] for number in used))
    return tuple(x if n in reached else None for n, x in zip(sources, gradients, strict=True))


def _captured(step: Callable[[], torch.Tensor], graph: Any, stream: Any) -> torch.Tensor:
    """Capture a step. An error that CUDA survives, such as too little memory, passes as it is."""
    failure = None
    try:
        # Other threads, such as a data loader's, may go on using CUDA meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            try:
                return step()
            except RuntimeError as error:
                failure = error
    except RuntimeError as error:  # a capture that cannot end may leave the generator unusable
        cause = private_compiler.reason_for(failure or error)
        raise PolympError(_CAPTURE_FAILED.format(cause)) from error
    raise failure


@contextlib.contextmanager
def _forbidding_waits() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*prototype feature")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


class _NotALeaf(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.data

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient
