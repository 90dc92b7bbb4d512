"""The eager engine, which every backend can run."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from polymp.distributed import traffic
from polymp.engine import eager_state, guards
from polymp.engine.batches import GlobalBatch
from polymp.engine.compiling.compilation import Compilation
from polymp.engine.contract import (
    CheckpointSource,
    EngineReport,
    Observer,
    StateShard,
    StepOutcome,
)
from polymp.engine.job import Job
from polymp.engine.passes import Passes
from polymp.engine.reduction import Reduction
from polymp.engine.replay import Replay
from polymp.engine.resharding import StateLayout, resharded
from polymp.engine.updater import Updater
from polymp.interfaces.types import Tensor
from polymp.native import walking
from polymp.native.arrays import nbytes
from polymp.parallel.zero.choice import zero_stage


class EagerEngine:
    """An `Engine` that runs the model's Python in each step. It only puts its parts in order."""

    name, is_graph = "eager", False

    def __init__(self, job: Job) -> None:
        self._traffic: traffic.Traffic | None = None
        self._steps = 0
        self._set_up(job)

    def follow(self, job: Job) -> None:
        """Go on with the job of a changed model. Weights that remain keep their optimizer state."""
        if job is not self._job:
            states, before = self._updater.states, self._layout
            self._set_up(job)
            self._updater.states = resharded(states, before, self._layout)

    def _set_up(self, job: Job) -> None:
        self._job = job
        job.stages.release_foreign_weights()
        trainable = [weight.tensor for weight in job.weights]
        self._zero = zero_stage(
            job.zero,
            trainable,
            job.roles,
            job.stages,
            job.mesh.dp_group,
            job.fp8_reduce,
            job.runs_user_code,
        )
        self._layout = StateLayout(job, self._zero.spans())
        self._compilation = Compilation(job, self._zero)
        self._passes = Passes(job, self._zero, self._compilation)
        self._reduction = Reduction(job, self._zero)
        self._updater = Updater(job, self._zero)
        self._replay = Replay(job, self._zero, self._passes, self._reduction, self._updater)

    def step(
        self, batch: GlobalBatch, lr: float, loss_scale: float, observer: Observer | None
    ) -> StepOutcome:
        self._steps += 1
        # Tensor ranks check their programs together, and only one of them may have a hook.
        is_together = self._job.mesh.tp_size > 1
        if guards.is_audited(self._steps) and (is_together or self._job.runs_user_code):
            self._compilation.expire()
            self._replay.expire()
        may_replay = not (observer or self._job.dropout.is_on)
        if may_replay and (replayed := self._replay.step(batch, lr, loss_scale)):
            return replayed
        micro_batches, before = self._passes.weigh(batch), traffic.so_far()
        with self._zero.step(len(micro_batches)):
            totals = self._passes.train(micro_batches, loss_scale, observer)
            shards = self._reduction.gradients()
            if observer:
                observer.gradients(eager_state.gradients(self._job, self._zero, shards))
            means, squares = self._reduction.results(totals, shards)
            norm = math.sqrt(squares) / loss_scale
            if math.isfinite(norm):
                self._reduction.check_replicas_once(shards)
                self._job.transaction.begin_update()
                self._updater.update(shards, norm, loss_scale, self._reduction.counts_here)
                self._zero.publish()
        self._traffic = traffic.so_far() - before
        return StepOutcome(means, norm, math.isfinite(norm))

    def evaluate(self, batch: GlobalBatch, observer: Observer | None = None) -> StepOutcome:
        totals = self._passes.evaluate(self._passes.weigh(batch, trains=False), observer)
        means, _ = self._reduction.results(totals, [])
        return StepOutcome(means)

    def predict(self, function: Callable[[Any, Any], Any], batch: GlobalBatch) -> list[Any]:
        return self._passes.predict(function, batch)

    def reading_weights(self) -> AbstractContextManager[Callable[[Tensor], Tensor]]:
        return nullcontext(self._zero.whole)

    def state_dict(self) -> dict[str, Tensor]:
        return self._job.stages.state_dict(self._zero.whole)

    def state_shards(self, moments: bool) -> Iterator[StateShard]:
        states = self._updater.current_states() if moments else {}
        return eager_state.state_shards(self._job, self._zero, states)

    def update_counts(self) -> dict[str, int]:
        return {name: state.updates for name, state in self._updater.current_states().items()}

    def prepare_load(self, source: CheckpointSource) -> Callable[[], None]:
        return eager_state.prepare_load(self._job, self._zero, self._updater, source)

    def report(self) -> EngineReport:
        parameters = walking.parameter_slots(self._job.model)
        return EngineReport(
            weight_bytes=sum(nbytes(slot.tensor) for slot in parameters),
            gradient_bytes=self._zero.gradient_bytes,
            optimizer_bytes=self._updater.bytes_held(),
            compiled=self._compilation.layer_names(),
            replayed=self._replay.is_active,
            traffic=self._traffic,
        )
