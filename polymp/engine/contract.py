"""The contract of an engine, which runs a trainer's steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from polymp.engine.batches import GlobalBatch
from polymp.interfaces.types import Array, Tensor


class NotCompilable(Exception):
    """A graph engine cannot run this model. No weight has changed."""


@dataclass(frozen=True)
class StepOutcome:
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


@dataclass(frozen=True)
class StateShard:
    """Consecutive elements of this tensor rank's flattened part of a weight, or of a moment."""

    tensor: Tensor
    """The model's parameter or buffer."""
    role: str
    """One of "weight", "gradient" and those of the optimizer's moments."""
    start: int
    values: Array
    """It may end in padding."""


class CheckpointSource(Protocol):
    """A checkpoint, by the model's tensors and in their layout."""

    updates: int

    def has(self, tensor: Tensor, role: str = "weight") -> bool: ...

    def updates_of(self, tensor: Tensor) -> int: ...

    def read(self, tensor: Tensor, role: str, start: int, length: int) -> Array:
        """The values of a `StateShard`."""


class Observer(Protocol):
    def forward(self) -> AbstractContextManager[None]:
        """Around each forward pass that counts."""

    def gradients(self, runs: Iterable[StateShard]) -> None:
        """The summed gradients, still under the loss scale."""


class Engine(Protocol):
    """Every method but `bytes_held`, `update_counts` and `prepare_load` is collective."""

    name: str

    def step(
        self, batch: GlobalBatch, lr: float, loss_scale: float, observer: Observer | None
    ) -> StepOutcome:
        """One update. A graph has compiled the same rate and scale, and gets no observer."""

    def evaluate(self, batch: GlobalBatch) -> StepOutcome:
        """The model is already in evaluation mode."""

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the whole model's weights and persistent buffers."""

    def runs(self, moments: bool) -> Iterator[StateShard]:
        """The data ranks' runs together hold each element of their stage's state once."""

    def update_counts(self) -> dict[str, int]:
        """By the weight's name, for at least those of which this rank has moments."""

    def prepare_load(self, saved: CheckpointSource) -> Callable[[], None]:
        """Read what this rank needs. Only the function that it returns changes anything."""

    def bytes_held(self) -> BytesHeld: ...
