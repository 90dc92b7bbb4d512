"""Keeping a trainer's job and engine in line with a model that changes between its calls."""

from __future__ import annotations

import contextlib
import dataclasses
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from polymp.distributed.messages import check_same, failing_together
from polymp.engine.job import Job
from polymp.engine.master_weights import master_weights
from polymp.engine.resuming import Resumption
from polymp.interfaces.fp8 import ScalingState
from polymp.interfaces.types import Module, Shape
from polymp.native import drift, replicas, walking
from polymp.parallel.stages import Stages
from polymp.registry import backend
from polymp.training.changes import KnownModel
from polymp.training.engines import Engines
from polymp.training.guard import ShardGuard
from polymp.training.layer_settings import LayerSettings


class ModelChangeHandler:
    """Owns a trainer's `job`, `engines` and FP8 `scaling`, and renews them when the model changes.

    It is the `Inspector` of `RankSync`, so all ranks act on a change that any of them has seen.
    """

    def __init__(self, job: Job, settings: LayerSettings, required_engine: str | None) -> None:
        self.job, self._settings = job, settings
        self.scaling = _scaling_state(job)
        self._may_shard = (job.zero == 3 and job.mesh.dp_size > 1) or job.mesh.pp_size > 1
        self._guard = ShardGuard(job.model, self._may_shard)
        with self._guard.lifted():
            self.engines = Engines(job, required_engine)
        self._known = KnownModel(job)
        self._is_up_to_date = False
        """Whether the present call has found the model unchanged, or has followed the change."""
        self._is_half_rebuilt = False

    @property
    def layers(self) -> list[Module]:
        return self._known.layers

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Enclose a call of the trainer, in which an engine may use and shard the weights."""
        self._is_up_to_date = False
        with self._guard.lifted():
            try:
                yield
            finally:
                if self._may_shard and self._is_up_to_date:
                    self._known.accept_forms()

    def report(self) -> Any:
        """Whether this rank's model has changed, and a checksum of a sample of its values."""
        if self._is_half_rebuilt or self._known.has_changed():
            return [True, None]
        values = drift.sample(self._known.parameters).tobytes() if self._has_replicas() else b""
        return [False, zlib.crc32(values)]

    def act_on(self, reports: list[Any], compare_values: bool) -> None:
        mesh = self.job.mesh
        if has_changed := any(changed for changed, _ in reports):
            self._follow()
        self._is_up_to_date = True
        # Each data-parallel group holds another part of the model.
        checksums = {
            (rank // (mesh.dp_size * mesh.tp_size), rank % mesh.tp_size, checksum)
            for rank, (_, checksum) in enumerate(reports)
        }
        may_differ = has_changed or len(checksums) > mesh.pp_size * mesh.tp_size
        if compare_values and may_differ and self._has_replicas():
            drift.check_same_values(self.job.model, mesh)

    def load(self, path: Path) -> Resumption:
        """Load a checkpoint. A weight that has trained in it gets its state, even if frozen now."""
        saved = Resumption(self.job, self.scaling, path)
        trained = {id(p) for p in self._known.parameters if saved.has(p) and saved.updates_of(p)}
        if trained - {id(weight.tensor) for weight in self.job.weights}:
            self._follow(trained)
            saved = Resumption(self.job, self.scaling, saved.checkpoint.path)
        with self.job.transaction.load():
            self.engines.load(saved)
        return saved

    def _has_replicas(self) -> bool:
        return self.job.mesh.dp_size > 1 and self.job.zero < 3

    def _follow(self, also_trained: Collection[int] = ()) -> None:
        job, known, world = self.job, self._known, self.job.mesh.world_group
        with failing_together(world):
            intact = known.intact_shapes()
        replicas.check_same_model(job.model, world, intact)
        trained = {*also_trained, *(id(weight.tensor) for weight in job.weights)}
        # A rank may have replaced a layer with an equal one, which no comparison of models shows.
        has_other_members = self._is_half_rebuilt or known.has_other_members()
        new = [s.name for s in walking.parameter_slots(job.model) if id(s.tensor) not in intact]
        changes = {"new layers": has_other_members, "new parameters": new}
        check_same(world, changes | {"converted parameters": len(known.reformed())})
        self._is_half_rebuilt = is_rebuilt = has_other_members or bool(known.reformed())
        self.engines.follow(lambda: self._renew_job(intact, trained, is_rebuilt))
        self._known, self._is_half_rebuilt = KnownModel(self.job), False

    def _renew_job(self, intact: Mapping[int, Shape], trained: set[int], is_rebuilt: bool) -> Job:
        """Return the same job if weights were only frozen, or unfrozen once more."""
        job, model, mesh = self.job, self.job.model, self.job.mesh
        if not is_rebuilt:
            weights = master_weights(model, job.stages.shapes, trained)
            if len(weights) > len(job.weights):
                self.job = dataclasses.replace(job, weights=weights)
            return self.job
        walking.move_(model, mesh.device)
        job.optimization.follow_model()
        stages = Stages(model, mesh, intact)
        weights = master_weights(model, stages.shapes, trained)
        new = [slot for slot in walking.parameter_slots(model) if id(slot.tensor) not in intact]
        replicas.align_parameters(new, mesh)
        by_layers = self._settings.job_fields(model, job.zero, mesh)
        self.job = dataclasses.replace(job, stages=stages, weights=weights, **by_layers)
        self.scaling = _scaling_state(self.job, self.scaling)
        return self.job


def _scaling_state(job: Job, earlier: ScalingState | None = None) -> ScalingState:
    """Return a state for the job's FP8 layers, with the scales that `earlier` has by name."""
    scaling: ScalingState = backend().scaling_state()
    if job.casting.fp8:
        scaling.register(job.model)
        if earlier:
            own, kept = scaling.state_dict(), earlier.state_dict()
            scaling.load_state_dict({name: kept.get(name, own[name]) for name in own})
    return scaling
