"""The backend's calls to the private API of PyTorch's compiler, which takes seconds to import."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.weak import WeakIdKeyDictionary

from polymp.interfaces.compiler import NotCompilable
from polymp.support.tree import tree_map

TRACING_ERRORS = TorchDynamoException
_READS_VALUES = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)
_SMALL_CONSTANT = 4096
OWN_CHECKPOINT = "it has checkpointing of its own, which compiling would undo; use recompute="


def reason_for(error: BaseException) -> str:
    """The first cause of a compiler's error, whose own text is about its internals."""
    while cause := error.__cause__ or error.__context__:
        if isinstance(error, _READS_VALUES):
            break
        error = cause
    text = str(error).strip().partition("\n")[0].rstrip(".")
    if isinstance(error, _READS_VALUES) or "numpy()" in text:
        return "it reads a tensor's values in Python, or makes a tensor whose shape depends on them"
    if "convert all Tensors to FakeTensors" in text:
        return "it reads a tensor that is neither an argument nor an attribute of its layers"
    return f"{type(error).__name__}: {text}"


def is_compiled_backward(node: Any) -> bool:
    """Whether a node of autograd's graph is a whole program's, which has no public class."""
    return bool(node.name() == "CompiledFunctionBackward")


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    """Trace with a symbol for this size. `dynamic=True` would make every size one."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def recomputing_from_inputs(count: int) -> dict[str, Any]:
    """Inductor's options for keeping nothing that the first `count` inputs alone can give again."""
    return {"joint_custom_post_pass": _RecomputeFromInputs(count)} if count else {}


class _RecomputeFromInputs(CustomGraphPass):
    """The public selective checkpointing chooses by operator, not by what a value comes from."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __call__(self, graph: torch.fx.Graph) -> None:
        inputs = graph.find_nodes(op="placeholder", sort=True)  # free sizes are among them
        derived = set([node for node in inputs if torch.is_tensor(node.meta["val"])][: self._count])
        for node in graph.nodes:
            sources = node.all_input_nodes
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            is_pure = node.op == "call_function" and not (is_random or node.is_impure())
            if is_pure and sources and derived.issuperset(sources):
                derived.add(node)
                node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)

    def uuid(self) -> str:
        return f"polymp: recompute from {self._count} inputs"


class OperatorList(TorchDispatchMode):
    """No public API sees the operators of a backward pass with their arguments."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._lines: list[str] = []
        self._outer_checkpoint, self._saw_checkpoint = _checkpoint_hook(), False
        self._names = WeakIdKeyDictionary({each: f"input {n}" for n, each in enumerate(inputs)})

    def __enter__(self) -> list[str]:
        super().__enter__()
        return self._lines

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        super().__exit__(kind, *details)
        if self._saw_checkpoint and kind is None:
            raise NotCompilable(OWN_CHECKPOINT)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        self._saw_checkpoint |= _checkpoint_hook() not in (None, self._outer_checkpoint)
        self._lines.append(f"{operator}{tree_map(self._name_of, (args, kwargs))}")
        result = operator(*args, **(kwargs or {}))
        for number, each in enumerate(result if isinstance(result, (list, tuple)) else [result]):
            if isinstance(each, torch.Tensor):
                self._names[each] = f"result {number} of {len(self._lines)}"
        return result

    def _name_of(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value in self._names:
            return self._names[value]
        is_readable = value.numel() <= _SMALL_CONSTANT and not value.is_meta
        return value.tolist() if is_readable else f"constant {id(self)}"


def _checkpoint_hook() -> object:
    """The hook through which a non-reentrant checkpoint is dropping saved tensors, if one is."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks and hooks[0].__module__ == CheckpointPolicy.__module__ else None
