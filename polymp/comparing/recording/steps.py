"""Recording a trainer's steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable

from polymp.comparing.recording.recorder import Destination, Recorder
from polymp.engine.batches import GlobalBatch
from polymp.engine.contract import Engine, Observer, StateShard, StepOutcome
from polymp.engine.job import Job
from polymp.engine.neutral_state import neutral_boxes
from polymp.interfaces.fp8 import ScalingState
from polymp.interfaces.types import Tensor
from polymp.native import patching, walking
from polymp.native.arrays import tensor, to_numpy
from polymp.native.patching import Patches
from polymp.native.splits import local_shard
from polymp.numerics.policy import precision_context
from polymp.registry import backend


class StepRecorder:
    """Writes each step of a trainer to a trace. It is the engine's `Observer`."""

    def __init__(self, job: Job, scaling: ScalingState, to: Destination) -> None:
        self._job, self._scaling = job, scaling
        self._recorder = Recorder(job.model, job.mesh, to)
        self._loss_scale = 1.0

    def follow(self, job: Job, scaling: ScalingState) -> None:
        """Go on in the same trace with the job that the trainer made for a changed model."""
        self._job, self._scaling = job, scaling

    def record(
        self,
        number: int,
        batch: GlobalBatch,
        engine: Callable[[], Engine],
        run: Callable[[Observer | None], StepOutcome],
    ) -> StepOutcome:
        """Record the step that `run` takes. `engine` gives the current one, which it may change."""
        recorder = self._recorder
        self._loss_scale = self._job.loss_scale
        setting = {"engine": engine().name, "precision": self._job.precision}
        if not recorder.records:
            self._add(engine().state_shards(moments=False))
            recorder.write(0, setting)
        recorder.activations.clear()  # of a step that raised
        recorder.add_data(batch.own.arrays)
        replays = recorder.is_detailed and engine().is_graph
        compiling = self._job.compiling
        is_eager = not engine().is_graph and (recorder.is_detailed or not compiling.compiler)
        with recorder.dropout_context(is_eager):
            if replays:
                self._replay(batch, engine().state_dict())
            outcome = run(self if recorder.is_detailed and not replays else None)
        if recorder.is_detailed:
            self._add(engine().state_shards(moments=False))
        recorder.write(number, setting, outcome.values["loss"], 1 / self._loss_scale, replays)
        return outcome

    def forward(self) -> contextlib.AbstractContextManager[None]:
        return self._recorder.activations.forward()

    def gradients(self, shards: Iterable[StateShard]) -> None:
        self._add(shards, 1 / self._loss_scale)

    def _add(self, shards: Iterable[StateShard], gradient_factor: float | None = None) -> None:
        for entry, _, boxes in neutral_boxes(self._job, shards):
            self._recorder.add_boxes(entry, boxes, gradient_factor)

    def _replay(self, batch: GlobalBatch, state: dict[str, Tensor]) -> None:
        """A graph shows no activations, so copies of its weights run the step's passes eagerly."""
        job, autograd = self._job, backend().autograd
        casts = Patches(job.model, job.casting.patch)
        copies = {id(slot.tensor): self._copy(slot, state) for slot in job.stages.slots}
        replacements = [(slot, copies[id(slot.tensor)]) for slot in job.stages.slots]
        for each, count in zip(batch.micro_batches, batch.counts, strict=True):
            if not count:
                continue
            watching = self.forward() if job.mesh.pp_rank == 0 else contextlib.nullcontext()
            with (
                patching.substituted(replacements),
                casts,
                precision_context(job.casting.policy),
                watching,
            ):
                loss = job.compute(each.with_arrays(each.tensors()))["loss"]
            job.mesh.random.select(split=False)
            (loss * (count / batch.total * self._loss_scale)).backward()
        self._scaling.update(skipped=True)
        for weight in job.weights:
            copy = copies[id(weight.tensor)]
            own = autograd.grad(copy)
            total = job.mesh.dp_group.all_reduce(autograd.detach(copy) * 0 if own is None else own)
            if job.mesh.dp_rank == 0:
                self.gradients(
                    [StateShard(weight.tensor, "gradient", 0, to_numpy(total).reshape(-1))]
                )

    def _copy(self, slot: walking.Slot, state: dict[str, Tensor]) -> Tensor:
        tensors = backend().tensors
        if not slot.is_parameter:
            return tensors.clone(slot.tensor)
        values = local_shard(to_numpy(state[slot.name]), slot.split)
        copy = tensors.parameter(tensor(values, tensors.dtype(slot.tensor)))
        backend().autograd.set_requires_grad(copy, backend().autograd.requires_grad(slot.tensor))
        return copy
