"""The backend's calls to OneFlow's private API. The conformance suite exercises each."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import oneflow as flow
from oneflow.framework import c_api_util

_internal = flow._oneflow_internal

PROBE = "ones_like"

FUNCTIONS = flow._C
"""Where the dropout layers look up their functions, which `nn.functional` only imports."""


def synchronize() -> None:
    """Wait for the eager operators, which run asynchronously on the CPU too."""
    _internal.eager.Sync()


def requested_exit_code() -> object:
    """Return the argument of `sys.exit`, which OneFlow records and Python hides from `atexit`."""
    cells = getattr(sys.exit, "__closure__", None) or ()
    return next((getattr(cell.cell_contents, "exit_code", None) for cell in cells), None)


def is_tracing() -> bool:
    return bool(_internal.lazy_mode.is_enabled())


def default_generator(device: str) -> flow.Generator:
    """Return a device's generator. The public `flow.default_generator` is the CPU's."""
    return _internal.default_generator(device)


def assign(target: flow.Tensor, source: flow.Tensor) -> None:
    """Overwrite `target`. `copy_` first broadcasts, for which half precision has no kernel."""
    flow._C.assign_local_tensor(target, source)


def on_grad(parameter: flow.Tensor, callback: Callable[[], None]) -> None:
    """Hook a parameter. The public `register_hook` fires before the gradient has accumulated."""
    parameter._register_post_grad_accumulation_hook(lambda _: callback())


def apply_function(
    forward: Callable[..., Any], backward: Callable[..., Any], *tensors: flow.Tensor
) -> flow.Tensor:
    """Apply a custom function of two closures. `autograd.Function.apply` takes only tensors."""
    return _internal.autograd.AutogradFunctionBase.apply("Custom", forward, backward, *tensors)


def all_reduce(tensor: flow.Tensor, ranks: Sequence[int]) -> flow.Tensor:
    """Sum over some ranks. `flow.comm` has no groups, and a change of SBP needs every rank."""
    devices = " ".join(f'device_name: "@{rank}:{_device_index(rank)}"' for rank in ranks)
    placement = f'device_tag: "{tensor.device.type}" {devices}'
    operator = _all_reduce_operator(placement)
    return flow._C.dispatch_eager_ccl_all_reduce(operator, tensor, parallel_conf=placement)


@functools.cache
def _all_reduce_operator(placement: str) -> Any:
    """Build an operator for each group, because one keeps the first ranks that it is given."""
    return flow.stateful_op("eager_ccl_all_reduce").Input("in").Output("out").Build()


def _device_index(rank: int) -> int:
    return rank % (flow.env.get_world_size() // flow.env.get_node_size())


def traced_operators() -> list[Any]:
    """Return the operators that have been traced so far into the current graph."""
    return list(c_api_util.GetCurrentJob().net.op)


def producers(tensors: Sequence[flow.Tensor]) -> list[str]:
    """Name the operator output behind each traced tensor, which an in-place operator changes.

    It asks through `PROBE`, one of the few operators that OneFlow removes if its result is unused.
    """
    probe = flow.stateful_op(PROBE).Input("like").Output("out").Build()
    for tensor in tensors:
        flow._C.dispatch_feed_variable(probe, tensor, l2=0)  # it applies any operator of one input
    probes = [op for op in traced_operators() if op.user_conf.op_type_name == PROBE]
    return [op.user_conf.input["like"].s[0] for op in probes[len(probes) - len(tensors) :]]


def keep_collectives_wide(graph: flow.nn.Graph) -> None:
    """Stop a pass that moves collectives onto half-precision values, and aborts on some graphs."""
    graph.config.proto.do_parallel_cast_before_widening_type_cast = False


def silence(graph: flow.nn.Graph) -> None:
    """Stop a graph from printing a line for a failed trace, as it does even for a handled one."""
    vars(graph)["_Graph__print"] = lambda *_, **__: None


def compiled_job(graph: flow.nn.Graph) -> Any:
    """Return the graph's operators and configuration after OneFlow's passes."""
    return graph._full_graph_proto


def generated_state(graph: flow.nn.Graph) -> dict[str, flow.Tensor]:
    """Return the variables that OneFlow added. `state_dict` has only local copies, on one rank."""
    native = graph._c_nn_graph
    return dict(zip(native.additional_var_names, native.additional_var_tensors, strict=True))


def runtime_of(graph: flow.nn.Graph) -> object:
    """Return the native object that owns a compiled graph's threads and variables."""
    return graph._c_nn_graph


def drop_runtime(graph: flow.nn.Graph) -> None:
    """Make a graph let go of that object. The graph cannot run afterwards."""
    graph._c_nn_graph = None


@contextlib.contextmanager
def compiling(graph: flow.nn.Graph, *inputs: flow.Tensor) -> Iterator[Any]:
    """Compile, with a block that may change the job between OneFlow's passes and its planner."""
    graph.build_graph(*inputs)
    job = compiled_job(graph)
    yield job
    graph._full_graph_proto = job
    graph.finish_complie_and_init_runtime()


def proto_dtype(dtype: flow.dtype) -> int:
    return _internal.deprecated.GetProtoDtype4OfDtype(dtype)


def gather_rows(weight: flow.Tensor, ids: flow.Tensor) -> flow.Tensor:
    """Look up rows with an operator that has an SBP rule for a weight split by rows."""
    return flow._C.gather(weight, ids, axis=0)
