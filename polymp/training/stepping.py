"""What happens around an engine's step: the rate, the scales, the counters and the trace."""

from __future__ import annotations

from typing import Any

from polymp.comparing.recording.recorder import requested
from polymp.comparing.recording.steps import StepRecorder
from polymp.engine.batches import GlobalBatch
from polymp.engine.contract import Observer, StepOutcome
from polymp.engine.prediction import PredictFunction
from polymp.engine.progress import Progress
from polymp.engine.split_check import check_split
from polymp.training.model_changes import ModelChangeHandler
from polymp.training.modes import ModeCheck
from polymp.training.results import StepResult, means


class Stepper:
    """Takes each of a trainer's steps as a whole, or not at all."""

    def __init__(self, changes: ModelChangeHandler) -> None:
        self._changes, self._mode_check = changes, ModeCheck()
        self.progress = Progress()
        trace = requested()
        self._recorder = StepRecorder(changes.job, changes.scaling, trace) if trace else None
        self._checked_job: object = None

    def step(self, batch: GlobalBatch) -> StepResult:
        job, layers, scaling = self._changes.job, self._changes.layers, self._changes.scaling
        self._mode_check.warn_once(job.model, layers)
        lr = job.optimization.begin_step(self.progress.updates)
        with job.transaction.step(layers) as undo:
            try:
                outcome = self._run(batch, lr)
            except BaseException:
                scaling.update(skipped=True)
                raise
            skipped = not outcome.updated
            if skipped:
                undo()
            job.optimization.end_step(outcome.updated)
            scaling.update(skipped=skipped)
            self.progress.advance(outcome.updated, job.scaler)
        return StepResult(*means(outcome, batch), lr, outcome.grad_norm, skipped, job.loss_scale)

    def evaluate(self, batch: GlobalBatch) -> StepOutcome:
        engines, recorder = self._changes.engines, self._current_recorder()

        def run(observer: Observer | None = None) -> StepOutcome:
            return engines.run(lambda engine: engine.evaluate(batch, observer))

        return recorder.evaluate(batch, lambda: engines.current, run) if recorder else run()

    def predict(self, function: PredictFunction, batch: GlobalBatch) -> list[Any]:
        engines, recorder = self._changes.engines, self._current_recorder()

        def run(function: PredictFunction) -> list[Any]:
            return engines.run(lambda engine: engine.predict(function, batch))

        return (
            recorder.predict(batch, engines.current, function, run) if recorder else run(function)
        )

    def _current_recorder(self) -> StepRecorder | None:
        if self._recorder:
            self._recorder.follow(self._changes.job, self._changes.scaling)
        return self._recorder

    def _run(self, batch: GlobalBatch, lr: float) -> StepOutcome:
        job, engines = self._changes.job, self._changes.engines

        def run(observer: Observer | None = None) -> StepOutcome:
            return engines.run(lambda engine: engine.step(batch, lr, job.loss_scale, observer))

        if job is not self._checked_job:
            check_split(job, engines.current, batch)
            self._checked_job = job
        recorder = self._current_recorder()
        return recorder.record(batch, lambda: engines.current, run) if recorder else run()
