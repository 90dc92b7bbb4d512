"""Operators over the tensor-parallel group. With one tensor rank, they communicate nothing."""

from __future__ import annotations

from polymp.distributed.mesh import current_mesh
from polymp.distributed.tensor_parallel import redistribute
from polymp.errors import SetupError
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Tensor
from polymp.numerics.policy import upcast
from polymp.ops._checks import shape_of
from polymp.ops.losses import LossReduction, class_labels, cross_entropy, reduce_counted
from polymp.registry import backend

SEQUENCE_DIM = -2


def split_sequence(x: Tensor) -> Tensor:
    """This rank's positions of `[..., length, width]`. Without sequence parallel, all of them."""
    mesh = current_mesh()
    if not mesh.sequence_parallel:
        return x
    mesh.random.select(split=True)
    return redistribute(x, mesh.tp_group, "whole", SEQUENCE_DIM)


def gather_sequence(x: Tensor) -> Tensor:
    """The inverse of `split_sequence`."""
    mesh = current_mesh()
    if not mesh.sequence_parallel:
        return x
    mesh.random.select(split=False)
    return redistribute(x, mesh.tp_group, SEQUENCE_DIM, "whole")


def vocab_parallel_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: LossReduction = "mean",
    group: Collectives | None = None,
) -> Tensor:
    """`cross_entropy` of `[rows, classes]` logits of which each rank has an equal run of classes.

    The logits are never gathered: the ranks exchange three numbers a row.
    """
    if logits.ndim != 2 or shape_of(labels) != shape_of(logits)[:1]:
        raise SetupError(
            "vocab_parallel_cross_entropy needs logits [rows, classes] and labels [rows], but got "
            f"{shape_of(logits)} and {shape_of(labels)}."
        )
    mesh = current_mesh()
    group = group or mesh.tp_group
    if group.size == 1:
        return cross_entropy(logits, labels, ignore_index=ignore_index, reduction=reduction)
    mesh.random.select(split=False)
    classes, counted = class_labels(labels, ignore_index, logits.shape[1] * group.size)
    losses = backend().tensor_parallel.cross_entropy(upcast(logits), classes, group)
    return reduce_counted(losses, counted, labels, reduction)
