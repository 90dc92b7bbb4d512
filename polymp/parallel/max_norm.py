"""Embeddings with `max_norm`, which shrink in place the rows that a rank's own batch looks up."""

from __future__ import annotations

from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Module, Tensor
from polymp.native import walking
from polymp.native.arrays import numel
from polymp.numerics.policy import upcast
from polymp.registry import backend


def limited_table(layer: Module) -> Tensor | None:
    """Return the weight of an embedding that has a `max_norm`, and None for any other layer."""
    settings = vars(layer)
    if settings.get("max_norm", settings.get("_max_norm")) is None:  # the latter is Paddle's
        return None
    weight = walking.real_parameter_table(layer).get("weight")
    return weight if weight is not None and numel(weight) else None


def merge_rows_(table: Tensor, group: Collectives) -> None:
    """Shrink every row that any data rank has shrunk, as one process with all the ids would."""
    kernels, values = backend().kernels, upcast(backend().autograd.detach(table))
    smallest = group.all_reduce(kernels.elementwise("abs", values), "min")
    backend().tensors.copy_(table, kernels.where(values < 0, -smallest, smallest))
