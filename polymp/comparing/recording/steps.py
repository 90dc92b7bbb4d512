"""Recording a trainer's steps and evaluations."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from polymp.comparing.recording import optimizers
from polymp.comparing.recording.recorder import Destination, Recorder, Sketches
from polymp.comparing.trace import Settings
from polymp.engine.batches import GlobalBatch
from polymp.engine.contract import Engine, Observer, StateShard, StepOutcome
from polymp.engine.job import Job
from polymp.engine.neutral_state import names_by_tensor, neutral_boxes
from polymp.engine.prediction import PredictFunction
from polymp.interfaces.fp8 import ScalingState
from polymp.interfaces.types import Module, Tensor
from polymp.native import patching, walking
from polymp.native.arrays import tensor, to_numpy
from polymp.native.patching import Patches
from polymp.native.splits import local_shard
from polymp.numerics.policy import precision_context
from polymp.registry import backend


class StepRecorder:
    """Writes each step and evaluation of a trainer to a trace. It is the engine's `Observer`."""

    def __init__(self, job: Job, scaling: ScalingState, to: Destination) -> None:
        self._job, self._scaling = job, scaling
        self._recorder = Recorder(job.model, job.mesh, to, job.dropout)
        self._seen = self._recorder.step
        self._loss_scale = 1.0

    def follow(self, job: Job, scaling: ScalingState) -> None:
        """Go on in the same trace with the job that the trainer made for a changed model."""
        self._job, self._scaling = job, scaling

    def record(
        self,
        batch: GlobalBatch,
        engine: Callable[[], Engine],
        run: Callable[[Observer | None], StepOutcome],
    ) -> StepOutcome:
        """Record the step that `run` takes. `engine` gives the current one, which it may change."""
        recorder, job, setting = self._recorder, self._job, self._setting(engine())
        self._loss_scale = job.loss_scale
        if not recorder.records:
            self._add(engine().state_shards(moments=False))
            recorder.write(0, setting)
        replays = recorder.is_detailed and engine().is_graph
        with self._watching(recorder.step, batch, recorder.is_detailed):
            if replays:
                self._replay(batch, engine().state_dict(), trains=True)
            outcome = run(self if recorder.is_detailed and not replays else None)
        self._add(engine().state_shards(moments=False))
        loss, settings = outcome.values["loss"], self._optimizer_settings()
        recorder.write(batch.step, setting, loss, 1 / self._loss_scale, replays, settings)
        return outcome

    def evaluate(
        self,
        batch: GlobalBatch,
        engine: Callable[[], Engine],
        run: Callable[[Observer | None], StepOutcome],
    ) -> StepOutcome:
        """Like `record`, for an evaluation."""
        recorder = self._recorder
        is_detailed = recorder.is_detailed_evaluation(batch.step)
        replays = is_detailed and engine().is_graph
        with self._watching(recorder.evaluation, batch, is_detailed):
            if replays:
                self._replay(batch, engine().state_dict(), trains=False)
            outcome = run(self if is_detailed and not replays else None)
        recorder.write_evaluation(batch.step, self._setting(engine()), outcome.values["loss"])
        return outcome

    def predict(
        self,
        batch: GlobalBatch,
        engine: Engine,
        function: PredictFunction,
        run: Callable[[PredictFunction], list[Any]],
    ) -> list[Any]:
        """Record what the function returns, and the layers too where each rank has them all."""
        recorder, mesh, mark = self._recorder, self._job.mesh, backend().runtime.generator_mark
        activations = recorder.evaluation.activations
        layers = recorder.is_detailed_evaluation(batch.step) and mesh.dp_size == mesh.world_size

        def watched(model: Module, rows: Any) -> Any:
            if activations.passes == len(batch.micro_batches):  # it only keeps the ranks in step
                return function(model, rows)
            with activations.forward(root=False, layers=layers):
                result = function(model, rows)
                if mesh.tp_rank == mesh.pp_rank == 0:
                    activations.note_result("", result)
            return result

        before = mark()
        with self._watching(recorder.evaluation, batch, is_detailed=False):
            results = run(watched)
        recorder.write_evaluation(batch.step, {**self._setting(engine), "draws": mark() != before})
        return results

    def forward(self) -> contextlib.AbstractContextManager[None]:
        return self._seen.activations.forward()

    def gradients(self, shards: Iterable[StateShard]) -> None:
        self._add(shards, 1 / self._loss_scale)

    def _watching(self, seen: Sketches, batch: GlobalBatch, is_detailed: bool) -> Patches:
        recorder, keyed = self._recorder, self._job.dropout
        self._seen = seen
        seen.activations.clear()  # of a call that raised
        seen.add_data(batch.own.arrays, is_detailed and seen is recorder.step)
        # Keyed masks need eager steps, so a compiled model that draws none goes without.
        needs_masks = is_detailed or keyed.has_drawn or not self._job.compiling.compiler
        keyed.is_on = keyed.is_strict or (recorder.has_dropout and needs_masks)
        return recorder.dropout_patches

    def _setting(self, engine: Engine) -> dict[str, Any]:
        return {"engine": engine.name, "precision": self._job.precision}

    def _optimizer_settings(self) -> dict[str, Settings]:
        optimization = self._job.optimization
        found = optimizers.of_groups(optimization.groups)
        if optimization.native and not found:
            found = optimizers.of_other_algorithm(optimization.native.adapter, optimization.factor)
        return optimizers.by_name(found, names_by_tensor(self._job))

    def _add(self, shards: Iterable[StateShard], gradient_factor: float | None = None) -> None:
        for entry, _, boxes in neutral_boxes(self._job, shards):
            self._recorder.step.add_boxes(entry, boxes, gradient_factor, not self._recorder.records)

    def _replay(self, batch: GlobalBatch, state: dict[str, Tensor], trains: bool) -> None:
        """A graph shows no activations, so copies of its weights run the passes eagerly."""
        job, autograd, keyed = self._job, backend().autograd, self._job.dropout
        patches = Patches(job.model, *[keyed.patch] * keyed.is_on, job.casting.patch)
        copies = {id(slot.tensor): self._copy(slot, state) for slot in job.stages.slots}
        replacements = [(slot, copies[id(slot.tensor)]) for slot in job.stages.slots]
        passes = zip(batch.micro_batches, batch.counts, batch.row_numbers(), strict=True)
        for each, count, rows in (each for each in passes if each[1]):
            nothing = contextlib.nullcontext()
            with (
                patching.substituted(replacements),
                patches,
                precision_context(job.casting.policy),
                keyed.forward(keyed.keys(batch.step, rows, trains)) if keyed.is_on else nothing,
                self.forward() if job.mesh.pp_rank == 0 else nothing,
                nothing if trains else autograd.no_grad(),
            ):
                loss = job.compute(each.with_arrays(each.tensors()))["loss"]
            job.mesh.random.select(split=False)
            if trains:
                (loss * (count / batch.total * self._loss_scale)).backward()
        if not trains:
            return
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
