"""What an engine needs to know of an optimizer: which weights it updates, and by which numbers."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from polymp.interfaces.types import Tensor
from polymp.interfaces.weights import ParameterSettings
from polymp.optim.optimizers import SGD, Optimizer
from polymp.optim.quantized import Quantized


@dataclass
class OptimizerState:
    """The optimizer's state for one weight, or for this rank's shard of it."""

    moments: list[Any]
    """Flat float32 tensors, or `Quantized` ones."""
    updates: int = 0

    def wide_moments(self) -> Iterator[Tensor]:
        return (each.decoded() if isinstance(each, Quantized) else each for each in self.moments)


@dataclass(frozen=True)
class Clipping:
    """Gradient clipping that a framework's optimizer does by itself, after the trainer's."""

    by: Literal["joint norm", "own norm", "value"]
    high: float
    low: float = 0.0
    """For "value", the lower bound."""
    scope: int = 0
    """For "joint norm": the weights whose clippings are equal, in this too, share one norm."""
    epsilon: float = 0.0
    """Added to a norm."""


@dataclass(frozen=True, eq=False)
class WeightGroup:
    """Parameters that one step updates alike. Some of them may be frozen."""

    parameters: tuple[Tensor, ...]
    algorithm: Optimizer
    """The update rule, with such settings as its betas. Its own rate and decay do not count."""
    lr: float
    weight_decay: float
    l1: float = 0.0
    """This times a weight's sign is added to its clipped gradient."""
    l2: float = 0.0
    """This times a weight is added to its clipped gradient."""
    is_clipped: bool = True
    """Whether its gradients are clipped, and count towards the norms that decide by how much."""
    clipping: Clipping | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the algorithm, the rate and the decay say all about the update."""
        return self.is_clipped and not (self.l1 or self.l2 or self.clipping)

    @property
    def form(self) -> Hashable:
        """All but the rate: what a compiled or captured step may take to be constant."""
        extras = self.l1, self.l2, self.is_clipped, self.clipping
        return tuple(map(id, self.parameters)), self.algorithm, self.weight_decay, extras

    def divided(self, settings: Iterable[ParameterSettings]) -> list[WeightGroup]:
        """Apply each parameter's own settings, with one group for each that differs."""
        members: dict[ParameterSettings, list[Tensor]] = {}
        for parameter, own in zip(self.parameters, settings, strict=True):
            members.setdefault(own, []).append(parameter)
        return [self._with(own, tuple(parameters)) for own, parameters in members.items()]

    def _with(self, own: ParameterSettings, parameters: tuple[Tensor, ...]) -> WeightGroup:
        lr = self.lr * own.lr_factor
        group = replace(self, parameters=parameters, lr=lr, is_clipped=own.is_clipped)
        if own.penalty is None:
            return group
        l1, l2 = own.penalty
        # SGD's weight decay is an L2 penalty. AdamW's is decoupled, and stays beside a penalty.
        if isinstance(self.algorithm, SGD):
            return replace(group, l1=l1, l2=0.0, weight_decay=l2)
        return replace(group, l1=l1, l2=l2)
