"""Embeddings with `max_norm`, which shrink in place the rows that a rank's own batch looks up."""

from __future__ import annotations

from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Tensor
from polymp.numerics.policy import upcast
from polymp.registry import backend


def merge_rows_(table: Tensor, group: Collectives) -> None:
    """Shrink every row that any data rank has shrunk, as one process with all the ids would."""
    kernels, values = backend().kernels, upcast(backend().autograd.detach(table))
    smallest = group.all_reduce(kernels.elementwise("abs", values), "min")
    backend().tensors.copy_(table, kernels.where(values < 0, -smallest, smallest))
