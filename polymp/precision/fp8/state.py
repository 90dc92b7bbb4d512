"""The FP8 scaling state."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from polymp.distributed.mesh import current_mesh
from polymp.errors import PolympError, SetupError
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Array, Module
from polymp.native import walking
from polymp.native.arrays import to_numpy
from polymp.numerics.fp8_recipe import FP8
from polymp.precision.fp8.choice import attach_records, records_of
from polymp.precision.fp8.records import ROLES, STORED_FIELDS, FlatRecords
from polymp.registry import backend
from polymp.support import listing


class ScalingState:
    """Keeps the scaling records of FP8 linears in flat buffers, and updates them all at once.

        wrapped = polymp.PrecisionWrapper(model, "fp8")
        state = polymp.ScalingState()
        state.register(wrapped)
        ...
        optimizer.step()
        state.update()

    Args:
        group: The ranks that share their amax values; all of them by default.
    """

    def __init__(self, *, group: Collectives | None = None) -> None:
        self._group = group or current_mesh().world_group
        self._layers: dict[str, Module] = {}
        self._models = 0
        self.roles: dict[str, FlatRecords] = {}

    def register(self, model: Module) -> None:
        """Pack the records of a model, or of its wrapper. Several models may share a state.

        A model that is not wrapped yet gets the records of the default recipe, for its wrapper.
        """
        walking.check_module(model)
        while isinstance(model, backend().precision_wrapper):
            model = model.module
        found = _with_records(model) or attach_records(model, FP8())
        known = {id(layer) for layer in self._layers.values()}
        prefix = f"{self._models}:" if self._models else ""
        new = {prefix + name: layer for name, layer in found.items() if id(layer) not in known}
        if not new:
            return
        if taken := [name for name, layer in new.items() if records_of(layer)["input"].buffers]:
            raise SetupError(f"{listing.abridged(taken)}: already in another ScalingState.")
        joined = self._layers | new
        self.roles = {
            role: FlatRecords(role, {name: records_of(each)[role] for name, each in joined.items()})
            for role in ROLES
        }
        self._layers, self._models = joined, self._models + 1
        for flat in self.roles.values():
            flat.pack(self._device())

    def update(self, skipped: bool = False) -> None:
        """Enter this step's amax values, and compute the scales. Every rank calls it once a step.

        Only training forwards, and their backward passes, leave such values. With `skipped`, for
        a step that overflowed, they are dropped.
        """
        for flat in self.roles.values():
            if skipped:
                flat.forget()
            else:
                flat.update(self._group)

    def verify(self) -> None:
        """Raise unless every layer's records are still views of the buffers, on its device."""
        strays = []
        for role, flat in self.roles.items():
            strays += [f"{each} ({role})" for each in flat.strays()]
            for name, layer in self._layers.items():
                if records_of(layer).get(role) is not flat.records[name]:
                    strays.append(f"{name} ({role})")
        if strays:
            raise PolympError(
                f"These no longer lie in the ScalingState's buffers: {listing.abridged(strays)}. "
                "Register a model again, in a new state, after giving it other records."
            )
        for flat in self.roles.values():
            if flat.device != self._device():
                flat.pack(self._device())

    def state_dict(self) -> dict[str, Array]:
        """Copies, under "layer/role/field". The second model's layers begin with "1:"."""
        return {
            f"{name}/{role}/{field}": row
            for role, flat in self.roles.items()
            for field in STORED_FIELDS
            for name, row in zip(flat.records, to_numpy(flat.fields[field]), strict=True)
        }

    def check_state_dict(self, state: Mapping[str, Array]) -> None:
        own = self.state_dict()
        problems = {
            "missing": sorted(own.keys() - state.keys()),
            "unexpected": sorted(state.keys() - own.keys()),
            "of another window": [
                k for k in own if k in state and np.shape(state[k]) != own[k].shape
            ],
        }
        if listed := listing.listed_problems(problems):
            raise SetupError(f"The FP8 state does not fit this model and recipe.{listed}")

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        self.check_state_dict(state)
        for role, flat in self.roles.items():
            flat.load(
                {
                    field: [state[f"{name}/{role}/{field}"] for name in flat.records]
                    for field in STORED_FIELDS
                }
            )

    def _device(self) -> str:
        devices = {walking.device_of(layer) or "cpu" for layer in self._layers.values()}
        if len(devices) > 1:
            raise SetupError(f"One ScalingState needs one device, but has {sorted(devices)}.")
        return devices.pop()


def _with_records(model: Module) -> dict[str, Module]:
    return {name: layer for name, layer in walking.first_names(model).items() if records_of(layer)}
