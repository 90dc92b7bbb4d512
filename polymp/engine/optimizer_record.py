"""What a checkpoint says about the optimizer, beyond the moments that an engine saves."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

import numpy as np

from polymp.checkpoint import trees
from polymp.checkpoint.manifest import NATIVE_STATE
from polymp.checkpoint.reader import CheckpointReader
from polymp.engine.job import Job
from polymp.errors import SetupError
from polymp.interfaces.types import Array
from polymp.optim.adopted import AdoptedOptimizer
from polymp.optim.optimizers import Optimizer
from polymp.registry import backend
from polymp.weights.entries import without_wrappers


def describe(job: Job) -> dict[str, Any]:
    """The manifest's "optimizer"."""
    optimizer = job.optimization.optimizer
    if isinstance(optimizer, Optimizer):
        settings = {k: v for k, v in vars(optimizer).items() if k != "no_decay"}
        groups = [asdict(group) for group in optimizer.groups]
        return {"kind": type(optimizer).__name__, **settings, "groups": groups}
    described: dict[str, Any] = {"kind": optimizer.name, "groups": optimizer.settings()}
    described["changed"] = optimizer.changed_settings()
    if optimizer.other_algorithm:
        described["parameters"] = _parameter_names(job, optimizer)
    return described


def native_state(job: Job) -> dict[str, Array]:
    """The tensors, by name, that this rank saves for an optimizer that polymp has not got."""
    native = job.optimization.native
    if not native or not native.other_algorithm or job.mesh.dp_rank:
        return {}
    arrays: list[Array] = []
    try:
        tree = json.dumps(trees.encode(native.adapter.state_dict(), arrays)).encode()
    except (TypeError, RecursionError) as error:
        raise SetupError(
            f"A checkpoint cannot hold the state of {native.name}, since {error}. Save "
            "trainer.state_dict() and optimizer.state_dict() with the framework's own function."
        ) from error
    named = {"tree": np.frombuffer(tree, np.uint8), **{str(n): x for n, x in enumerate(arrays)}}
    return {f"{_prefix(job)}/{name}": values for name, values in named.items()}


class SavedOptimizer:
    """A checkpoint's optimizer, once it is known to fit the job's. Making one changes nothing."""

    def __init__(self, job: Job, reader: CheckpointReader) -> None:
        job.optimization.read()
        self._job, self._reader, self._native = job, reader, job.optimization.native
        self._saved = reader.manifest.optimizer
        self._is_alike = bool(self._native) and self._is_of_same_class()
        roles = {name.partition("/")[0] for name in reader.manifest.tensors}
        self._has_native_state = NATIVE_STATE in roles
        if self._has_native_state:
            self._check_native_state()
        else:
            self._check_moments(roles - {"weight", "random", "fp8"})
        if self._native and self._is_alike and any(self._saved["changed"]):
            counts = len(self._saved["groups"]), len(self._native.settings())
            if counts[0] != counts[1]:
                self._refuse("had scheduled rates for {} parameter groups, not {}".format(*counts))

    def read_state(self) -> dict[Any, Any] | None:
        """This rank's part of the state of an optimizer that polymp has not got."""
        if not self._has_native_state:
            return None

        def read(name: object) -> Array:
            return self._reader.tensor(f"{_prefix(self._job)}/{name}")[...]

        return dict(trees.decode(json.loads(read("tree").tobytes()), read))

    def clear(self) -> None:
        """Before an engine loads the moments, drop those that a native optimizer has."""
        if self._native and not self._native.other_algorithm:
            self._native.adapter.clear_states()
            self._native.note_state(is_in_engine=True)

    def restore(self, state: dict[Any, Any] | None) -> None:
        """Give a native optimizer its `state`, and the settings that have changed in the run."""
        if not (native := self._native):
            return
        settings, changed = native.settings(), native.changed_settings()
        if state is None:
            counts = [info.updates for info in self._reader.manifest.weights.values()]
            native.adapter.set_shared_count(max([self._reader.manifest.updates, *counts]))
        else:
            native.adapter.load_state_dict(state)
        if self._is_alike and len(self._saved["groups"]) == len(settings):
            # `load_state_dict` may have replaced the settings that are to remain this run's own.
            wanted = map(_resumed, settings, changed, self._saved["groups"], self._saved["changed"])
            native.change_settings(wanted)

    def _is_of_same_class(self) -> bool:
        assert self._native is not None
        same_backend = self._reader.manifest.written_by.get("backend") == backend().name
        return (
            same_backend and "changed" in self._saved and self._saved["kind"] == self._native.name
        )

    def _check_moments(self, roles: set[str]) -> None:
        optimization, manifest = self._job.optimization, self._reader.manifest
        fits = optimization.groups and roles == set(optimization.moments)
        if (manifest.updates or roles) and not fits:
            reason = self._native and self._native.other_algorithm
            self._refuse(
                f"does not fit {optimization.optimizer}" + (f": {reason}" if reason else "")
            )

    def _check_native_state(self) -> None:
        mesh, writer = self._job.mesh, self._reader.manifest.written_by
        if not self._is_alike or (writer["tp"], writer["pp"]) != (mesh.tp_size, mesh.pp_size):
            self._refuse(
                f"resumes only with that optimizer on {writer['backend']}, at tp={writer['tp']} "
                f"and pp={writer['pp']}"
            )
        assert self._native is not None
        same_groups = len(self._saved["groups"]) == len(self._native.settings())
        if not same_groups or self._saved["parameters"] != _parameter_names(
            self._job, self._native
        ):
            self._refuse("had other parameters or groups, or had them in another order")

    def _refuse(self, reason: str) -> None:
        raise SetupError(
            f"{self._reader.folder} holds the state of {self._saved.get('kind')}, which {reason}. "
            "polymp.load_weights takes the weights alone."
        )


def _resumed(
    own: dict[str, Any], changed_here: list[str], saved: dict[str, Any], changed_there: list[str]
) -> dict[str, Any]:
    """A group's settings after loading: the saved value of each that either run has changed."""
    return own | {key: saved[key] for key in (*changed_here, *changed_there) if key in saved}


def _prefix(job: Job) -> str:
    return f"{NATIVE_STATE}/{job.mesh.pp_rank}-{job.mesh.tp_rank}"


def _parameter_names(job: Job, native: AdoptedOptimizer) -> list[str | None]:
    names = {id(slot.tensor): without_wrappers(slot.name) for slot in reversed(job.stages.slots)}
    return [names.get(id(parameter)) for parameter in native.adapter.parameters()]
