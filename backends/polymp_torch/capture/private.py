"""Capture's calls to private PyTorch APIs. They are slow to import, so they are kept apart."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

DispatchMode = TorchDispatchMode
"""The documented way to see ATen calls, which has no public import path."""


@dataclass(frozen=True)
class Guard:
    """Something that export assumed about sizes, and the code that made it assume so."""

    condition: Any
    file: str
    function: str


def schema_of(operator: Any) -> Any:
    """Return an operator's name and arguments, or None for any other callable."""
    return getattr(operator, "_schema", None)


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    """Export's public table has only some of PyTorch's decompositions."""
    core = core_aten_decompositions()
    return core[operator] if operator in core else decomposition_table.get(operator)


def expression_of(size: Any) -> Any:
    """Return the sympy expression of a symbolic number."""
    return size.node.expr


def guards_of(example: torch.Tensor) -> Iterator[Guard]:
    """List the guards behind a fake tensor. An exported program has them only as source text."""
    shapes = example.fake_mode.shape_env
    for guard in shapes.guards:
        frame = guard.sloc.framework_loc
        file, function = getattr(frame, "filename", str(frame)), getattr(frame, "name", "")
        yield Guard(shapes.replace(guard.expr), file, function)
    for check in shapes.deferred_runtime_asserts.get(None, ()):
        yield Guard(shapes.replace(check.expr), "", "")


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    """`torch.compile` has no public way back to the module that it wraps."""
    return getattr(model, "_orig_mod", model)


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Fake tensors have no addresses to compare."""
    return torch._C._is_alias_of(first, second)
