"""The contract of an engine, which runs a trainer's steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from polymp.distributed.traffic import Traffic
from polymp.engine.batches import GlobalBatch
from polymp.interfaces.types import Array, Tensor


@dataclass(frozen=True)
class StepOutcome:
    """What an engine found in a step or an evaluation. It is the same on every rank."""

    values: dict[str, float]
    """The loss, under "loss", and the metrics: each a weighted mean over the whole batch."""
    grad_norm: float = 0.0
    updated: bool = False
    """False in an evaluation, and after gradients that were not finite."""


@dataclass(frozen=True)
class EngineReport:
    """The engine's part of `Trainer.plan`. Sizes are measured from this rank's tensors."""

    weight_bytes: int
    gradient_bytes: int | None
    """None where the gradients are internal to a graph."""
    optimizer_bytes: int
    compiled: list[str]
    """The names of the compiled layers. The model itself has the empty name."""
    replayed: bool = False
    traffic: Traffic | None = None
    """That of the last step. None before the first, and where a graph does its own."""


@dataclass(frozen=True)
class StateShard:
    """Consecutive elements of a flattened weight, or of its gradient or optimizer state.

    Under tensor parallel, they are counted within this rank's part of the weight.
    """

    tensor: Tensor
    """The model's parameter or buffer that the values belong to."""
    role: str
    """What the values are: "weight", "gradient", or the name of one of the optimizer's moments."""
    start: int
    values: Array
    """They may end in padding."""


class CheckpointSource(Protocol):
    """A checkpoint as an engine reads it: by the model's tensors, and in their layout."""

    updates: int
    """How many steps of the saved run were not skipped."""

    def has(self, tensor: Tensor, role: str = "weight") -> bool:
        """Whether the checkpoint has these values for one of the model's tensors."""

    def updates_of(self, tensor: Tensor) -> int:
        """How often the optimizer has updated this weight."""

    def read(self, tensor: Tensor, role: str, start: int, length: int) -> Array:
        """The `values` of the `StateShard` with these fields."""


class Observer(Protocol):
    """What an engine shows its step to, while `polymp record` is recording."""

    def forward(self) -> AbstractContextManager[None]:
        """Entered around each forward pass that counts towards the loss."""

    def gradients(self, shards: Iterable[StateShard]) -> None:
        """Called with the summed gradients, which still carry the loss scale."""


class Engine(Protocol):
    """Owns a job's optimizer state, and runs its steps.

    Every method but `report`, `update_counts` and `prepare_load` is collective. A graph engine
    raises `NotCompilable`, before any weight has changed, for a model that it cannot run.
    """

    name: str
    is_graph: bool
    """Whether a step is one compiled graph, inside which an observer can see nothing."""

    def step(
        self, batch: GlobalBatch, lr: float, loss_scale: float, observer: Observer | None
    ) -> StepOutcome:
        """Train on one batch. A graph computes the same rate and loss scale by itself.

        It calls the job's `Transaction.begin_update` before any weight can change.
        """

    def evaluate(self, batch: GlobalBatch, observer: Observer | None = None) -> StepOutcome:
        """Find the loss of a batch. The model is already in evaluation mode."""

    def predict(self, function: Callable[[Any, Any], Any], batch: GlobalBatch) -> list[Any]:
        """The function's result for each micro-batch. The model is already in evaluation mode."""

    def reading_weights(self) -> AbstractContextManager[Callable[[Tensor], Tensor]]:
        """Give a function that finds the value, without ZeRO, of one of this stage's tensors."""

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the whole model's weights and persistent buffers."""

    def state_shards(self, moments: bool) -> Iterator[StateShard]:
        """This rank's shards to save. Together, a stage's data ranks give each element once."""

    def update_counts(self) -> dict[str, int]:
        """How often each weight was updated, by name, for at least those with state here."""

    def prepare_load(self, source: CheckpointSource) -> Callable[[], None]:
        """Read what this rank needs. Only the function that it returns changes anything."""

    def report(self) -> EngineReport:
        """What the engine holds, and what it has compiled."""
