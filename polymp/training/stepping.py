"""What happens around an engine's step: the rate, the scales, the counters and the trace."""

from __future__ import annotations

from polymp.comparing.recording.recorder import requested
from polymp.comparing.recording.steps import StepRecorder
from polymp.engine.batches import GlobalBatch
from polymp.engine.contract import Observer, StepOutcome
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
        self._recorder = trace and StepRecorder(changes.job, changes.scaling, trace)
        self._recorded_job = changes.job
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
        return self._changes.engines.run(lambda engine: engine.evaluate(batch))

    def _run(self, batch: GlobalBatch, lr: float) -> StepOutcome:
        job, engines = self._changes.job, self._changes.engines

        def run(observer: Observer | None = None) -> StepOutcome:
            return engines.run(lambda engine: engine.step(batch, lr, job.loss_scale, observer))

        if job is not self._checked_job:
            check_split(job, engines.current, batch)
            self._checked_job = job
        if not self._recorder:
            return run()
        if job is not self._recorded_job:
            self._recorder.follow(job, self._changes.scaling)
            self._recorded_job = job
        return self._recorder.record(self.progress.step + 1, batch, lambda: engines.current, run)
