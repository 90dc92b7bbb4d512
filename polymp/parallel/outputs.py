"""Giving every pipeline stage the output of the last one."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

from polymp.distributed.messages import all_gather_json, failing_together
from polymp.errors import SetupError
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Tensor
from polymp.parallel.transformers import is_cache
from polymp.registry import backend


def from_last_stage(output: Any, group: Collectives) -> Any:
    """Return the last stage's `output` on every stage. Its form travels as JSON, never pickled."""
    last, tensors = group.size - 1, list[Tensor]()
    with failing_together(group):
        form = _describe(output, tensors) if group.rank == last else None
    own = iter(tensors)

    def rebuild(kind: str, content: Any) -> Any:
        if kind == "tensor":
            shape, dtype = content
            blank = backend().tensors.full(shape, 0, dtype, group.device)
            return group.broadcast(next(own, blank), last)
        if kind == "constant":
            return content
        if kind == "record":
            module, name, fields = content
            return getattr(sys.modules[module], name)(**rebuild(*fields))
        return {"dict": dict, "list": list, "tuple": tuple}[kind](rebuild(*x) for x in content)

    return rebuild(*all_gather_json(form, group)[last])


def _describe(value: Any, tensors: list[Tensor]) -> tuple[str, Any]:
    """Return the kind and the content of a value, and append the tensors in it to `tensors`."""
    if backend().tensors.is_tensor(value):
        tensors.append(value)
        return "tensor", [list(value.shape), backend().tensors.dtype(value)]
    if value is None or isinstance(value, (int, float, str)):
        return "constant", value
    if type(value) in (dict, list, tuple):
        items = value.items() if isinstance(value, dict) else value
        return type(value).__name__, [_describe(item, tensors) for item in items]
    kind = type(value)
    is_findable = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    if isinstance(value, Mapping) and dataclasses.is_dataclass(value) and is_findable:
        # As transformers' outputs are. Each stage has only its own part of their cache.
        fields = {key: each for key, each in value.items() if not is_cache(each)}
        return "record", [kind.__module__, kind.__name__, _describe(fields, tensors)]
    raise SetupError(
        f"The model returns a {type(value).__name__}, which cannot pass between pipeline stages. "
        "Return tensors in plain dicts, lists or tuples, or call trainer.whole_model()."
    )
