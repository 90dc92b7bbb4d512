"""Checking a graph against the eager loss: when it is new, and then at growing intervals."""

from __future__ import annotations

import contextlib
import math

import numpy as np

from polymp import to_numpy
from polymp.distributed.mesh import current_mesh
from polymp.distributed.messages import all_gather_json
from polymp.engine import guards
from polymp.engine.batches import GlobalBatch
from polymp.engine.job import Job
from polymp.interfaces.compiler import NotCompilable
from polymp.native import walking
from polymp.native.patching import Patches
from polymp.native.saved_buffers import SavedBuffers
from polymp.native.snapshot import Snapshot
from polymp.numerics.policy import precision_context
from polymp.registry import backend
from polymp.support.listing import abridged
from polymp_oneflow.graph.mirror import Mirror

_TOLERANCES = {"fp32": 1e-3, "bf16": 3e-2, "fp16": 3e-2, "fp8": 0.2}


class Audit:
    """That of one graph. It also finds what the Python of a step changes, which a graph would not.

    The losses cannot be compared if the graph `draws` random numbers, or if it regroups unequal
    shares of rows. Nor can they if they differ from the start, as when a loss relates the rows of
    different data ranks.
    """

    def __init__(self, job: Job, draws: bool) -> None:
        self._job, self._steps, self._expected = job, 0, math.nan
        self._is_comparable = not draws
        self._refusal: str | None = None

    def before_step(self, batch: GlobalBatch, mirror: Mirror) -> None:
        """Raise `NotCompilable` on all ranks if the graph would not do what the Python does."""
        self._steps, self._expected = self._steps + 1, math.nan
        is_due = not self._refusal and (self._steps == 1 or guards.is_audited(self._steps))
        world = self._job.mesh.world_group
        if is_due and any(all_gather_json(self._job.runs_user_code, world)):  # one may have a hook
            with mirror.whole_model():
                own = self._run_eagerly(batch)
            losses, changes = zip(*all_gather_json(own, world), strict=True)
            rows, size = {rank.rows for rank in batch.ranks}, self._job.micro_batch_size
            if len(rows) == 1 and (
                size is None or batch.own.rows <= size or not batch.own.rows % size
            ):
                self._expected = sum(losses) * self._job.mesh.dp_size / len(losses)
            if changed := next(filter(None, changes), None):
                self._refusal = f"A graph would lose the step's change to {abridged(changed, 3)}."
        if self._refusal:
            raise NotCompilable(self._refusal)

    def after_step(self, loss: float) -> None:
        tolerance = _TOLERANCES[self._job.precision]
        agrees = math.isclose(loss, self._expected, rel_tol=tolerance, abs_tol=tolerance**2)
        if self._steps == 1:
            self._is_comparable &= agrees
        elif self._is_comparable and not agrees and math.isfinite(loss + self._expected):
            self._refusal = (
                f"The graph gave a loss of {loss:.6g} for the eager {self._expected:.6g}. The "
                "model or loss_fn reads something that has changed since it was traced."
            )

    def _run_eagerly(self, batch: GlobalBatch) -> tuple[float, list[str]]:
        """This rank's part of the mean loss, and what computing it has changed. That is undone."""
        job, tensors = self._job, backend().tensors
        snapshot, loss = Snapshot(model=job.model, loss_fn=job.loss_fn), math.nan
        registered = {id(slot.tensor) for slot in walking.slots(job.model)}
        others = [
            (name, tensor, tensors.clone(tensor))
            for name, tensor in snapshot.tensors
            if id(tensor) not in registered
        ]
        buffers = SavedBuffers(walking.distinct_layers(job.model))
        with contextlib.suppress(Exception):  # bad ids and the like are for the graph to report
            loss = self._mean_loss(batch)
        buffers.restore()
        # The trace has refused any tensor that is read and then replaced.
        changed = [each.name for each in snapshot.undo_changes() if not each.is_of_tensors]
        for name, tensor, before in others:
            if not np.array_equal(to_numpy(tensor), to_numpy(before), equal_nan=True):
                changed.append(name)
                tensors.copy_(tensor, before)
        return loss, changed

    def _mean_loss(self, batch: GlobalBatch) -> float:
        job, total = self._job, 0.0
        with (
            Patches(job.model, job.casting.patch, _spare_random_streams),
            backend().autograd.no_grad(),
        ):
            for each, count in zip(batch.micro_batches, batch.counts, strict=True):
                with precision_context(job.casting.policy):
                    loss = job.compute(each.with_arrays(each.tensors()))["loss"]
                total += to_numpy(loss).item() * count / batch.total if count else 0.0
        return total


def _spare_random_streams(patches: Patches) -> None:
    """OneFlow cannot rewind its generator, and a resumed run is audited in other steps."""
    patches.override(current_mesh().random, "drops", False)
    patches.override(current_mesh().random, "select", lambda *_, **__: None)
