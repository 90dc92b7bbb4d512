"""The contract of an engine, which runs a trainer's steps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from polymp.interfaces.types import Tensor

if TYPE_CHECKING:
    from polymp.training.batches import SharedBatch


class NotCompilable(Exception):
    """A graph engine cannot run this model. No weight has changed."""


@dataclass(frozen=True)
class Outcome:
    """The same on every rank."""

    values: dict[str, float]
    """The loss, under "loss", and the metrics: each a weighted mean over the whole batch."""
    grad_norm: float = 0.0
    updated: bool = False
    """False in an evaluation, and after gradients that were not finite."""


@dataclass(frozen=True)
class BytesHeld:
    """Measured from the tensors that this rank holds."""

    weights: int
    gradients: int | None
    """None where they are internal to a graph."""
    optimizer: int


class Engine(Protocol):
    """Every method but `bytes_held` is collective."""

    name: str

    def step(self, batch: SharedBatch, lr: float, loss_scale: float) -> Outcome:
        """One update. An engine that compiled the schedule and the scale has the same values."""

    def evaluate(self, batch: SharedBatch) -> Outcome:
        """The model is already in evaluation mode."""

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the whole model's weights and persistent buffers."""

    def bytes_held(self) -> BytesHeld: ...
