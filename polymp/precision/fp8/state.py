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
from polymp.native.roles import Roles
from polymp.numerics.fp8_recipe import FP8
from polymp.precision.fp8.choice import attach_records, records_of
from polymp.precision.fp8.scaling_records import ROLES, STORED_FIELDS, FlatRecords
from polymp.registry import backend
from polymp.support import listing


class ScalingState:
    """The owner of FP8 scales: it keeps those of all FP8 linears in flat buffers and updates them.

    An FP8 linear has a scaling record for each of four roles: "input", "weight", "output_grad" and
    "weight_grad". A record holds a scale and the history of the tensor's amax, its largest
    magnitude. Packing the records lets one all-reduce for each role serve every layer.

    `Trainer` makes its own state. A hand-written loop needs one for delayed scaling.

    Args:
        group: The ranks that share their amax values; all of them by default.

    Example:
        >>> model = polymp.PrecisionWrapper(nn.Sequential(nn.Linear(16, 16)), "fp8")
        >>> state = polymp.ScalingState()
        >>> state.register(model)
        >>> ops.sum(model(ops.full([16, 16], 7.0))).backward()
        >>> state.update()  # after optimizer.step()
        >>> state.state_dict()["0/input/scale"].tolist()  # E4M3's largest value is 448 = 7 * 64
        [64.0]
    """

    def __init__(self, *, group: Collectives | None = None) -> None:
        self._group = group or current_mesh().world_group
        self._layers: dict[str, Module] = {}
        self._model_count = 0
        self.roles: dict[str, FlatRecords] = {}

    def register(self, model: Module) -> None:
        """Move the scaling records of a model's FP8 linears into this state's flat buffers.

        Afterwards each layer's records are views of those buffers, and assigning a new tensor to
        one raises an error. Several models may share a state.

        Args:
            model: A model or its `PrecisionWrapper`. A model that is not wrapped yet gets the
                records of the default recipe, which a wrapper with that recipe then uses.

        Raises:
            SetupError: `model` is not a module of the backend, has no linear to run in FP8, or
                belongs to another state; or the registered layers differ in recipe or device.
        """
        walking.check_module(model)
        while isinstance(model, backend().precision_wrapper):
            model = model.module
        found = _layers_with_records(model) or attach_records(Roles(model), FP8())
        known = {id(layer) for layer in self._layers.values()}
        prefix = f"{self._model_count}:" if self._model_count else ""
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
        self._layers, self._model_count = joined, self._model_count + 1
        for flat in self.roles.values():
            flat.pack(self._device())

    def update(self, skipped: bool = False) -> None:
        """Add this step's amax values to the histories, and compute the next scales.

        Every rank of the group calls it once a step. Only forward passes in training mode, and
        their backward passes, record amax values.

        Args:
            skipped: The step overflowed, so drop its amax values and keep the scales.
        """
        for flat in self.roles.values():
            if skipped:
                flat.forget()
            else:
                flat.update(self._group)

    def verify(self) -> None:
        """Check that every layer's scaling records are still views of this state's buffers.

        If the layers have moved to another device, the buffers follow them.

        Raises:
            PolympError: A record has been replaced, so that updates would not reach it.
            SetupError: The layers are on several devices.
        """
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
        """Return NumPy copies of all scaling records, under keys of the form "layer/role/field".

        The fields are "scale", "inverse_scale", "history" and "count". The keys of the second
        registered model begin with "1:", those of the third with "2:", and so on.
        """
        return {
            f"{name}/{role}/{field}": row
            for role, flat in self.roles.items()
            for field in STORED_FIELDS
            for name, row in zip(flat.records, to_numpy(flat.fields[field]), strict=True)
        }

    def check_state_dict(self, state: Mapping[str, Array]) -> None:
        """Raise `SetupError` if `load_state_dict` would refuse `state`, and change nothing."""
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
        """Restore all scaling records in place, and drop the amax values of the current step.

        Args:
            state: What `state_dict` returned, on any backend.

        Raises:
            SetupError: Keys are missing or unexpected, or the histories have another length.
                Nothing has then been changed.
        """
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


def _layers_with_records(model: Module) -> dict[str, Module]:
    return {name: layer for name, layer in walking.first_names(model).items() if records_of(layer)}
