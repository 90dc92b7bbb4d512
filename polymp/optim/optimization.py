"""A job's optimizer and schedule, bound to its model and read anew in each step."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from polymp.distributed.mesh import Mesh
from polymp.distributed.messages import all_gather_json
from polymp.errors import SetupError
from polymp.interfaces.types import Module, Tensor
from polymp.interfaces.weights import ParameterSettings
from polymp.native import walking
from polymp.optim import groups, schedules
from polymp.optim.adopted import AdoptedOptimizer
from polymp.optim.native import adapter_class
from polymp.optim.optimizers import AdamW, Optimizer
from polymp.optim.schedules import Schedule
from polymp.optim.weight_groups import WeightGroup
from polymp.porting.settings import ported_settings


class Optimization:
    """Tells an engine how to update each weight, whichever kind of optimizer the user gave.

    A trainer calls `begin_step`, lets the engine update by `groups`, and calls `end_step`.
    Making one changes nothing, so that a refused optimizer leaves the model as it was.
    """

    def __init__(
        self,
        model: Module,
        optimizer: Any,
        schedule: Schedule | Callable[[int], float] | None,
        mesh: Mesh,
        zero: int,
    ) -> None:
        self._model, self._mesh, self._adapter = model, mesh, adapter_class()
        self.schedule = schedules.checked(schedule)
        self.optimizer: Optimizer | AdoptedOptimizer
        if optimizer is None or isinstance(optimizer, Optimizer):
            self.optimizer = optimizer or AdamW()
        else:
            self.optimizer = AdoptedOptimizer(optimizer, mesh, zero)
        self.factor = 1.0
        """The schedule's factor in this step."""
        self.groups: list[WeightGroup] = []
        """This step's settings. Empty for an optimizer that only its framework can run."""
        self.moments: tuple[str, ...] = ()
        """The names of the tensors that polymp's algorithm keeps for each weight."""
        self.follow_model()

    def described(self) -> dict[str, object]:
        """What all ranks must agree on. A function's own `repr` has its address."""
        schedule = self.schedule if isinstance(self.schedule, Schedule) else "a function"
        return {"optimizer": self.optimizer, "schedule": schedule}

    @property
    def native(self) -> AdoptedOptimizer | None:
        return self.optimizer if isinstance(self.optimizer, AdoptedOptimizer) else None

    @property
    def algorithm(self) -> Optimizer | None:
        """polymp's algorithm, with the first group's settings; None if it has not got this one."""
        return self.groups[0].algorithm if self.groups else None

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.optimizer, AdamW) and self.optimizer.state_bits == 8

    @property
    def shared_count(self) -> int | None:
        """The updates so far, if the optimizer counts them for all weights and not for each."""
        return self.native.adapter.shared_count if self.native else None

    def follow_model(self) -> None:
        """Find the model's parameters, at first and after any was replaced."""
        self._parameters = [slot for slot in walking.slots(self._model) if slot.is_parameter]
        self.ported_settings = ported_settings(self._model)
        if isinstance(self.optimizer, Optimizer):
            self._own_groups = _weight_groups(self.optimizer, self._parameters)
        else:
            self.optimizer.follow(self._parameters)
        self.read()

    def read(self) -> None:
        """Bring `groups` and `moments` up to date with the optimizer and the parameters."""
        if isinstance(self.optimizer, Optimizer):
            found = [each for group in self._own_groups for each in self._divided(group)]
        else:
            found = self.optimizer.read()
            if self.ported_settings:  # which the framework's optimizer does not know of
                found = [each for group in found for each in self._divided(group)]
            if self.ported_settings and not found:
                raise SetupError(
                    "The port's parameters have rates or regularizers of their own, which "
                    f"{self.optimizer.name} would ignore. Use a plain SGD, Adam or AdamW."
                )
        self.groups = [replace(group, lr=group.lr * self.factor) for group in found]
        # The names never get fewer: a momentum that falls to 0 leaves its buffers behind.
        self.moments = max([self.moments, *(each.algorithm.moments for each in found)], key=len)

    def begin_step(self, updates: int) -> float:
        """Settle the step that follows `updates` updates, and return its rate. It is collective."""
        self.factor = schedules.factor_of(self.schedule, updates)
        self.read()
        optimizer = self.optimizer
        lr = optimizer.lr if isinstance(optimizer, Optimizer) else optimizer.begin_step(self.factor)
        if self._mesh.world_size > 1 and (self.native or not isinstance(self.schedule, Schedule)):
            self._check_ranks_agree(lr * self.factor)
        return lr * self.factor

    def end_step(self, updated: bool) -> None:
        if self.native:
            self.native.end_step(updated)

    def exempt_from_clipping(self) -> set[int]:
        """The `id` of each parameter that says that its gradient must not be clipped."""
        tensors = [slot.tensor for slot in self._parameters]
        settings = self._settings_of(tensors)
        pairs = zip(tensors, settings, strict=True) if settings else ()
        return {id(tensor) for tensor, own in pairs if not own.is_clipped}

    def needs_eager(self) -> str | None:
        """Why a graph engine cannot take this step, as a sentence; or None."""
        if self.is_quantized:
            return "A graph has no operator for 8-bit optimizer state."
        if not (native := self.native):
            return None
        if native.other_algorithm:
            return f"A graph cannot run {native.name}: {native.other_algorithm}."
        if native.adapter.has_state():
            return f"A graph cannot take over the state that {native.name} already has."
        return None

    def _divided(self, group: WeightGroup) -> list[WeightGroup]:
        settings = self._settings_of(group.parameters)
        return group.divided(settings) if settings else [group]

    def _settings_of(self, parameters: Sequence[Tensor]) -> list[ParameterSettings] | None:
        if self.ported_settings:
            return [self.ported_settings.get(id(each), ParameterSettings()) for each in parameters]
        return self._adapter.parameter_settings(parameters) if self._adapter else None

    def _check_ranks_agree(self, lr: float) -> None:
        """The user's own code sets these numbers, and replicas would drift apart unnoticed."""
        settings = self.native.settings() if self.native else None
        own = [repr(lr), zlib.crc32(repr(settings).encode())]
        first, *others = all_gather_json(own, self._mesh.world_group)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise SetupError(
                    f"The optimizer's settings differ between rank 0 (rate {first[0]}) and rank "
                    f"{rank} (rate {other[0]}). Step the scheduler on every rank, and give it "
                    "values that are the same on all, such as the loss that the trainer returns."
                )


def _weight_groups(optimizer: Optimizer, parameters: list[walking.Slot]) -> list[WeightGroup]:
    """One group for each pair of a rate and a decay that the optimizer gives to any parameter."""
    given = groups.values_by_parameter(parameters, optimizer.groups)
    exempt = groups.chosen(parameters, optimizer.no_decay, "no_decay")
    members: dict[tuple[float, float], list[Any]] = {}
    for slot in walking.distinct(parameters):
        own = given.get(id(slot.tensor), {})
        decay = 0 if id(slot.tensor) in exempt else own.get("weight_decay", optimizer.weight_decay)
        members.setdefault((own.get("lr", optimizer.lr), decay), []).append(slot.tensor)
    algorithm = optimizer._algorithm()
    return [
        WeightGroup(tuple(tensors), algorithm, float(lr), float(decay))
        for (lr, decay), tensors in members.items()
    ]
