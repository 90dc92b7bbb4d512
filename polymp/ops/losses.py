"""Losses, which run in float32 under any precision."""

from __future__ import annotations

from typing import Literal, TypeAlias, get_args

from polymp.errors import SetupError, check_choice, check_number
from polymp.interfaces.types import Tensor
from polymp.numerics.policy import upcast
from polymp.ops import arithmetic, tensors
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
    """Logits are `[rows, classes, ...]`, and integer labels `[rows, ...]`.

    A label equal to `ignore_index` counts neither in the sum nor in the divisor of the mean.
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
        uniform = -arithmetic.mean(arithmetic.log_softmax(rows), -1)
        losses = losses * (1 - label_smoothing) + uniform * label_smoothing
    return reduce_counted(losses, counted, labels, reduction)


def mse_loss(prediction: Tensor, target: Tensor, *, reduction: LossReduction = "mean") -> Tensor:
    """The squared error. The shapes must be equal."""
    prediction, target = _matched("mse_loss", prediction, target)
    return _reduce(backend().kernels.elementwise("square", prediction - target), reduction)


def l1_loss(prediction: Tensor, target: Tensor, *, reduction: LossReduction = "mean") -> Tensor:
    """The absolute error. The shapes must be equal."""
    prediction, target = _matched("l1_loss", prediction, target)
    return _reduce(arithmetic.abs(prediction - target), reduction)


def binary_cross_entropy_with_logits(
    logits: Tensor, target: Tensor, *, reduction: LossReduction = "mean"
) -> Tensor:
    """For targets from 0 to 1, in the shape of the logits."""
    x, target = _matched("binary_cross_entropy_with_logits", logits, target)
    # max(x, 0) as (x + |x|) / 2, which has the right gradient at 0.
    size = arithmetic.abs(x)
    softplus = (x + size) * 0.5 + arithmetic.log(1 + arithmetic.exp(-size))
    return _reduce(softplus - x * target, reduction)


def class_labels(labels: Tensor, ignore_index: int, count: int) -> tuple[Tensor, Tensor]:
    """Flat labels with class 0 in place of the ignored ones, and which of them count."""
    if "int" not in tensors.dtype(labels):
        raise SetupError(f"cross_entropy needs integer labels, but got {tensors.dtype(labels)}.")
    flat = tensors.astype(tensors.reshape(labels, (-1,)), "int64")
    counted = flat != ignore_index
    classes = flat * tensors.astype(counted, "int64")
    return checked_indices("A label", classes, count), counted


def reduce_counted(
    losses: Tensor, counted: Tensor, labels: Tensor, reduction: LossReduction
) -> Tensor:
    losses = arithmetic.where(counted, losses, 0.0)
    if reduction != "mean":
        return _reduce(tensors.reshape(losses, labels.shape), reduction)
    return arithmetic.sum(losses) / arithmetic.sum(tensors.astype(counted, tensors.dtype(losses)))


def _matched(loss: str, prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    if shape_of(prediction) != shape_of(target):
        raise SetupError(
            f"{loss} needs equal shapes, but got {shape_of(prediction)} and {shape_of(target)}."
        )
    prediction = upcast(prediction)
    return prediction, tensors.astype(target, tensors.dtype(prediction))


def _reduce(losses: Tensor, reduction: LossReduction) -> Tensor:
    check_choice("reduction", reduction, get_args(LossReduction))
    if reduction == "none":
        return losses
    return arithmetic.mean(losses) if reduction == "mean" else arithmetic.sum(losses)
