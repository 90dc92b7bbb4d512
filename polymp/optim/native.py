"""The optional contract through which a trainer takes the framework's own optimizers."""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from polymp.interfaces.types import Tensor
from polymp.interfaces.weights import ParameterSettings
from polymp.optim.weight_groups import OptimizerState, WeightGroup
from polymp.registry import backend


class OtherAlgorithmError(Exception):
    """Raised for an optimizer that polymp's AdamW and SGD cannot stand in for. It says why."""


class NativeOptimizer(ABC):
    """One of the framework's own optimizers, which its user may change between any two steps.

    A backend names its subclass in `Backend.native_optimizer`.
    """

    base: ClassVar[type]
    """The class from which the framework's optimizers derive."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.name = type(optimizer).__name__

    @staticmethod
    def parameter_settings(parameters: Sequence[Tensor]) -> list[ParameterSettings] | None:
        """What each parameter says about its own update, or None if they say nothing."""
        return None

    def needs_sparse_gradients(self) -> bool:
        """Whether it updates only the rows that a sparse gradient has. A trainer's are dense."""
        return False

    @abstractmethod
    def parameters(self) -> list[Tensor]:
        """The tensors that it updates."""

    @abstractmethod
    def rate(self) -> float | None:
        """The present rate of its first group, or None if it has no rate."""

    @abstractmethod
    def groups(self) -> list[WeightGroup]:
        """Its next update in polymp's terms. Raises `OtherAlgorithmError` if they cannot say it."""

    @abstractmethod
    def is_elementwise(self) -> bool:
        """Whether an element's update is known to depend on no other element."""

    @abstractmethod
    def is_by_parameter(self) -> bool:
        """Whether a parameter's update is known to depend on no other parameter."""

    @abstractmethod
    def step(self, factor: float) -> None:
        """Run its own update, from the parameters' gradients and at its rates times `factor`."""

    def note_step(self) -> None:  # noqa: B027 - optional
        """Hear that the trainer has taken a step, which may have been skipped."""

    @property
    def shared_count(self) -> int | None:
        """The count of updates, if it keeps one for all weights and not one for each."""
        return None

    def set_shared_count(self, count: int) -> None:  # noqa: B027 - optional
        """Set `shared_count`, if it has one."""

    @abstractmethod
    def has_state(self) -> bool:
        """Whether it holds state for any weight."""

    # Its state, in polymp's terms. These are called only while `groups` succeeds.

    @abstractmethod
    def states(self, moments: Sequence[str]) -> dict[int, OptimizerState]:
        """Its own tensors for the moments of these names, by the `id` of each weight with state."""

    @abstractmethod
    def set_states(self, moments: Sequence[str], states: Mapping[int, OptimizerState]) -> None:
        """The inverse of `states`. Other weights' state stays."""

    @abstractmethod
    def clear_states(self) -> None:
        """Forget every weight's state."""

    # Its state, for a checkpoint.

    @abstractmethod
    def state_dict(self) -> dict[Any, Any]:
        """All of its state, in a form that holds in another process."""

    @abstractmethod
    def load_state_dict(self, state: dict[Any, Any]) -> None:
        """The inverse of `state_dict`."""

    @abstractmethod
    def settings(self) -> list[dict[str, Any]]:
        """The values that a scheduler may change, for each group that has its own."""

    @abstractmethod
    def set_settings(self, settings: Sequence[Mapping[str, Any]]) -> None:
        """Change those of its `settings` that are given."""


def adapter_class() -> type[NativeOptimizer] | None:
    """The backend's implementation of the contract, if it has one."""
    where = backend().native_optimizer
    return pkgutil.resolve_name(where) if where else None
