"""Turning changes in place into new values, since a program assigns each name once.

A change to a view is written back into the tensor that it views. Every other view of that tensor
is then out of date, and is taken again when it is next read.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from polymp.porting.capture.graph import Variable
from polymp.porting.capture.refusals import NotPortable
from polymp_torch.capture.emitter import Emitter
from polymp_torch.capture.rules.shapes import reshaped

_SAME_ORDER = frozenset(
    [
        "alias",
        "contiguous",
        "dropout",
        "feature_dropout",
        "flatten",
        "reshape",
        "reshape_as",
        "squeeze",
        "to",
        "type_as",
        "unflatten",
        "unsqueeze",
        "view",
        "view_as",
    ]
)


@dataclass(eq=False)
class Cell:
    """The present value of a tensor, or of the list that a `split` gave."""

    value: Any
    source: View | None = None
    changes: int = 0
    """How often the memory had changed when `value` was found."""
    is_models_own: bool = False
    """Whether this is a tensor that the model holds, and not a copy that has its value."""

    @property
    def base(self) -> Cell:
        return self.source.parent.base if self.source else self

    def read(self) -> Any:
        if self.source and self.changes != self.base.changes:
            self.value, self.changes = self.source.take(), self.base.changes
        return self.value

    def write(self, value: Any) -> None:
        if self.source:
            self.source.parent.write(self.source.put(value))
        self.value, self.changes = value, self.base.changes + (self.source is None)


@dataclass(frozen=True)
class View:
    parent: Cell
    take: Callable[[], Any]
    """Gives the view of the parent's present value."""
    put: Callable[[Any], Any]
    """Gives the parent's value after the view has been set to this one."""


def view_cell(value: Any, source: View) -> Cell:
    return Cell(value, source, source.parent.base.changes)


def written_back(emit: Emitter, operator: str, whole: Variable, part: Any, *args: Any) -> Variable:
    """Return `whole` with `part` in place of its view `operator(whole, *args)`."""
    if operator in _SAME_ORDER:
        return reshaped(emit, part, whole.shape)
    match operator, args:
        case "slice", _ if part.shape == whole.shape:
            return part
        case "slice", _:
            return emit.slice_scatter(whole, part, *args)
        case "select", _:
            return emit.select_scatter(whole, part, *args)
        case "narrow", (dim, start, length) if not isinstance(start, int) or start >= 0:
            return emit.slice_scatter(whole, part, dim, start, start + length)
        case "transpose", _:
            return emit.transpose(part, *args)
        case "t", _:
            return emit.transpose(part, 0, -1)
        case "permute", (dims,):
            order = [dim % whole.ndim for dim in dims]
            return emit.permute(part, [order.index(dim) for dim in range(whole.ndim)])
        case "split" | "split_with_sizes" | "chunk", (_, dim):
            return emit.cat(part, dim)
        case "unbind", (dim,):
            return emit.stack(part, dim)
    raise NotPortable(
        f"A change in place to a view from {operator}", "Change a clone of the view instead."
    )
