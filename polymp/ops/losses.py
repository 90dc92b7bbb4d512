"""Losses, which run in float32 under any precision."""

from __future__ import annotations

from typing import Literal, TypeAlias, get_args

from polymp.errors import SetupError, check_choice, check_number
from polymp.interfaces.types import Tensor
from polymp.numerics.policy import upcast
from polymp.ops import activations, elementwise, logic, reductions, tensors
from polymp.ops._checks import shape_of
from polymp.ops._indices import checked_indices
from polymp.registry import backend

LossReduction: TypeAlias = Literal["mean", "sum", "none"]


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: LossReduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return the cross-entropy between logits and class labels, computed in at least float32.

    Args:
        logits: Unnormalised scores of shape `[rows, classes, ...]`. Flatten the batch and length of
            a language model's `[batch, length, classes]` first.
        labels: Integer classes of shape `[rows, ...]`.
        ignore_index: A label that counts neither in the sum nor in the divisor of the mean.
        reduction: "mean", "sum", or "none" for a loss in the shape of `labels`.
        label_smoothing: The share of the target, from 0 to 1, to spread evenly over all classes.

    Raises:
        SetupError: The shapes do not match, the labels are not integers, a label is out of range,
            or a setting is invalid.

    Example:
        >>> logits, labels = ops.zeros([3, 4]), polymp.tensor([2, -100, 0])
        >>> print(polymp.to_numpy(ops.cross_entropy(logits, labels, reduction="none")).round(3))
        [1.386 0.    1.386]
        >>> round(polymp.to_numpy(ops.cross_entropy(logits, labels)).item(), 3)
        1.386
    """
    check_number("label_smoothing", label_smoothing, 0, 1, bounds="[]")
    shape = shape_of(logits)
    if len(shape) < 2 or shape_of(labels) != (shape[0], *shape[2:]):
        raise SetupError(
            "cross_entropy needs logits [rows, classes, ...] and labels [rows, ...], but got "
            f"{shape} and {shape_of(labels)}. For sequences, flatten batch and length first."
        )
    rows = tensors.flatten(tensors.permute(upcast(logits), (0, *range(2, len(shape)), 1)), 0, -2)
    classes, counted = class_labels(labels, ignore_index, shape[1])
    losses = backend().kernels.cross_entropy(rows, classes)
    if label_smoothing:
        uniform = -reductions.mean(activations.log_softmax(rows), -1)
        losses = losses * (1 - label_smoothing) + uniform * label_smoothing
    return reduce_counted(losses, counted, labels, reduction)


def mse_loss(prediction: Tensor, target: Tensor, *, reduction: LossReduction = "mean") -> Tensor:
    """Return the squared error between a prediction and its target, in at least float32.

    Args:
        prediction: A floating tensor.
        target: A tensor of exactly the same shape. It is not broadcast.
        reduction: "mean", "sum", or "none" for the loss of each element.

    Raises:
        SetupError: The shapes differ, or `reduction` is invalid.

    Example:
        >>> polymp.to_numpy(ops.mse_loss(polymp.tensor([1.0, 3.0]), ops.zeros([2]))).item()
        5.0
    """
    prediction, target = _checked_operands("mse_loss", prediction, target)
    return reduced(backend().kernels.elementwise("square", prediction - target), reduction)


def l1_loss(prediction: Tensor, target: Tensor, *, reduction: LossReduction = "mean") -> Tensor:
    """Return the absolute error between a prediction and its target, in at least float32.

    Args:
        prediction: A floating tensor.
        target: A tensor of exactly the same shape. It is not broadcast.
        reduction: "mean", "sum", or "none" for the loss of each element.

    Raises:
        SetupError: The shapes differ, or `reduction` is invalid.
    """
    prediction, target = _checked_operands("l1_loss", prediction, target)
    return reduced(elementwise.abs(prediction - target), reduction)


def binary_cross_entropy_with_logits(
    logits: Tensor, target: Tensor, *, reduction: LossReduction = "mean"
) -> Tensor:
    """Return the binary cross-entropy of `sigmoid(logits)`, computed in at least float32.

    Args:
        logits: Unnormalised scores.
        target: Probabilities from 0 to 1, in exactly the shape of `logits`.
        reduction: "mean", "sum", or "none" for the loss of each element.

    Raises:
        SetupError: The shapes differ, or `reduction` is invalid.

    Example:
        >>> loss = ops.binary_cross_entropy_with_logits(ops.zeros([2]), polymp.tensor([0, 1]))
        >>> round(polymp.to_numpy(loss).item(), 3)
        0.693
    """
    x, target = _checked_operands("binary_cross_entropy_with_logits", logits, target)
    # max(x, 0) as (x + |x|) / 2, which has the right gradient at 0.
    magnitude = elementwise.abs(x)
    softplus = (x + magnitude) * 0.5 + elementwise.log(1 + elementwise.exp(-magnitude))
    return reduced(softplus - x * target, reduction)


def class_labels(labels: Tensor, ignore_index: int, count: int) -> tuple[Tensor, Tensor]:
    """Return the labels as flat int64 classes, and a mask of those that count in the loss.

    An ignored label becomes class 0, so that it can be used as an index. `count` is the number of
    classes.
    """
    if "int" not in tensors.dtype(labels):
        raise SetupError(f"cross_entropy needs integer labels, but got {tensors.dtype(labels)}.")
    flat = tensors.astype(tensors.reshape(labels, (-1,)), "int64")
    counted = flat != ignore_index
    classes = flat * tensors.astype(counted, "int64")
    return checked_indices("A label", classes, count), counted


def reduce_counted(
    losses: Tensor, counted: Tensor, labels: Tensor, reduction: LossReduction
) -> Tensor:
    """Reduce flat per-label losses, leaving out those for which the mask `counted` is False."""
    losses = logic.where(counted, losses, 0.0)
    if reduction != "mean":
        return reduced(tensors.reshape(losses, labels.shape), reduction)
    return reductions.sum(losses) / reductions.sum(tensors.astype(counted, tensors.dtype(losses)))


def _checked_operands(loss: str, prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Refuse unequal shapes, and return both tensors in the prediction's upcast dtype."""
    if shape_of(prediction) != shape_of(target):
        raise SetupError(
            f"{loss} needs equal shapes, but got {shape_of(prediction)} and {shape_of(target)}."
        )
    prediction = upcast(prediction)
    return prediction, tensors.astype(target, tensors.dtype(prediction))


def reduced(losses: Tensor, reduction: LossReduction) -> Tensor:
    check_choice("reduction", reduction, get_args(LossReduction))
    if reduction == "none":
        return losses
    return reductions.mean(losses) if reduction == "mean" else reductions.sum(losses)
