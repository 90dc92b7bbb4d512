"""What a trainer's steps and evaluations return."""

from __future__ import annotations

from dataclasses import dataclass

from polymp.engine.batches import GlobalBatch
from polymp.engine.contract import StepOutcome


@dataclass(frozen=True)
class EvalResult:
    """What `Trainer.evaluate` returns. It is the same on every rank.

    Attributes:
        loss: The mean over all ranks' batches.
        metrics: The means of the other scalars that `loss_fn` returned.
        count: The total weight of those batches: their rows, or the sum of `count_fn`.
    """

    loss: float
    metrics: dict[str, float]
    count: float


@dataclass(frozen=True)
class StepResult(EvalResult):
    """What `Trainer.step` returns: an `EvalResult` from before the update, and more.

    Attributes:
        lr: This step's learning rate; with the framework's own optimizer, its first group's.
        grad_norm: The global gradient norm before clipping.
        skipped: Whether a gradient was not finite, so that no rank updated anything.
        loss_scale: The loss scale after this step; 1 without loss scaling.
    """

    lr: float
    grad_norm: float
    skipped: bool
    loss_scale: float


def means(outcome: StepOutcome, batch: GlobalBatch) -> tuple[float, dict[str, float], float]:
    """Return the fields of an `EvalResult`."""
    metrics = dict(outcome.values)
    return metrics.pop("loss"), metrics, batch.total
