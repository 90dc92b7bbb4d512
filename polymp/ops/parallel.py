"""Operators over the tensor-parallel group. With one tensor rank, they communicate nothing."""

from __future__ import annotations

from contextvars import ContextVar

from polymp.distributed.mesh import current_mesh
from polymp.distributed.tensor_parallel import redistribute
from polymp.errors import SetupError
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Tensor
from polymp.numerics.policy import upcast
from polymp.ops import tensors
from polymp.ops._checks import shape_of
from polymp.ops.losses import LossReduction, class_labels, cross_entropy, reduce_counted
from polymp.registry import backend

SEQUENCE_DIM = -2
IMPOSSIBLE = -1e30
"""The logit of a padding class. It is finite, so that differences of logits stay finite."""

logits_are_whole: ContextVar[bool] = ContextVar("polymp_whole_logits", default=False)
"""True inside `Trainer.predict`, where a vocabulary-parallel head gathers its output."""


def split_sequence(x: Tensor) -> Tensor:
    """Keep this rank's share of the positions under sequence parallel, or else return `x`.

    Every tensor rank must call it, because the backward pass gathers the gradient.

    Args:
        x: A tensor of shape `[..., length, width]` that is the same on every tensor rank.

    Returns:
        Under sequence parallel, a tensor of shape `[..., length / tp_size, width]`.

    Raises:
        SetupError: The tensor ranks cannot share `length` equally.
    """
    mesh = current_mesh()
    if not mesh.sequence_parallel:
        return x
    own = redistribute(x, mesh.tp_group, "whole", SEQUENCE_DIM)
    mesh.random.select(True, own.shape, SEQUENCE_DIM)
    return own


def gather_sequence(x: Tensor) -> Tensor:
    """Join the positions of all tensor ranks under sequence parallel, or else return `x`.

    This undoes `split_sequence`. Every tensor rank must call it.

    Args:
        x: This rank's positions, of shape `[..., length / tp_size, width]`.

    Returns:
        A tensor of shape `[..., length, width]` that is the same on every tensor rank.
    """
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
    """Return the cross-entropy of logits whose classes are split over the tensor ranks.

    The logits are never gathered: the ranks exchange three numbers for each row. Every rank of the
    group must call it, and gets the same loss. With one rank, it is `cross_entropy`.

    Args:
        logits: This rank's shard, of shape `[rows, classes / ranks]`, as `nn.VocabParallelHead`
            gives it. Rank 0 holds the first classes.
        labels: Integer classes of the whole vocabulary, of shape `[rows]`, the same on every rank.
        ignore_index: A label that counts neither in the sum nor in the divisor of the mean.
        reduction: "mean", "sum", or "none" for the loss of each row.
        group: The ranks that split the classes; the mesh's tensor-parallel group by default.

    Raises:
        SetupError: The shapes do not match, the labels are not integers, a label is out of range,
            or `reduction` is invalid.

    Example:
        >>> logits = nn.VocabParallelHead(8, vocab_size=100)(ops.zeros([2, 8]))
        >>> loss = ops.vocab_parallel_cross_entropy(logits, polymp.tensor([7, 99]))
        >>> round(polymp.to_numpy(loss).item(), 3)  # log(100)
        4.605
    """
    if logits.ndim != 2 or shape_of(labels) != shape_of(logits)[:1]:
        raise SetupError(
            "vocab_parallel_cross_entropy needs logits [rows, classes] and labels [rows], but got "
            f"{shape_of(logits)} and {shape_of(labels)}."
        )
    mesh = current_mesh()
    group = group or mesh.tp_group
    if group.size == 1 or logits_are_whole.get():
        return cross_entropy(logits, labels, ignore_index=ignore_index, reduction=reduction)
    mesh.random.select(split=False)
    classes, counted = class_labels(labels, ignore_index, logits.shape[1] * group.size)
    losses = backend().tensor_parallel.cross_entropy(upcast(logits), classes, group)
    return reduce_counted(losses, counted, labels, reduction)


def without_padding(logits: Tensor, size: int, padded_size: int, group: Collectives) -> Tensor:
    """Make the classes from `size` on impossible, in logits that the group splits by class."""
    if size == padded_size:
        return logits
    mask = tensors.astype(tensors.arange(padded_size) >= size, "float32") * IMPOSSIBLE
    if group.size > 1:
        mask = backend().tensor_parallel.share_of(logits, mask, -1, group)
    return upcast(logits) + mask
