"""The contracts of tensor parallelism."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Tensor

Placement: TypeAlias = int | Literal["whole", "partial"]
"""How a group holds a tensor: split along a dimension, all of it each, or as terms of a sum."""


@dataclass(frozen=True)
class Split:
    """How a parameter is divided. Each rank holds an equal part of `padded_size` along `dim`."""

    group: Collectives
    dim: int
    size: int
    padded_size: int


class ParallelLinear(Protocol):
    """A linear layer of which each rank holds a part."""

    weight: Tensor
    bias: Tensor | None
    splits: dict[str, Split]
    """By parameter name. One that is missing here is whole on every rank."""

    def __call__(self, x: Tensor) -> Tensor: ...


class TensorParallel(ABC):
    """The steps of parallel layers that involve other ranks. The group has at least two."""

    @abstractmethod
    def redistribute(
        self,
        x: Tensor,
        group: Collectives,
        source: Placement,
        target: Placement,
        gradient: Placement,
    ) -> Tensor:
        """`x`, held as `source`, now held as `target`. Its gradient will come as `gradient`."""

    @abstractmethod
    def embedding(self, ids: Tensor, weight: Tensor, group: Collectives) -> Tensor:
        """Rows of a weight that is split along them. The result is partial."""

    @abstractmethod
    def cross_entropy(self, logits: Tensor, labels: Tensor, group: Collectives) -> Tensor:
        """Each row's loss, whole, from `[rows, classes]` logits that are split by class."""

    def placing_like(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """A function that gives a gradient its weight's layout, where tensors carry one."""
        return lambda gradient: gradient

    @abstractmethod
    def share_of(self, x: Tensor, whole: Tensor, dim: int, group: Collectives) -> Tensor:
        """The part of a constant that lines up with `x`, which is split along `dim`."""
