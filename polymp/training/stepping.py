"""What happens around an engine's step: the rate, the scales, the counters and the trace."""

from __future__ import annotations

from polymp.engine.batches import GlobalBatch
from polymp.engine.contract import Observer, StepOutcome
from polymp.engine.progress import Progress
from polymp.recording.recorder import requested
from polymp.recording.steps import StepRecorder
from polymp.training.following import Follower
from polymp.training.modes import ModeCheck
from polymp.training.results import StepResult, means


class Stepper:
    """Takes each of a trainer's steps as a whole, or not at all."""

    def __init__(self, follower: Follower) -> None:
        self._follower, self._mode_check = follower, ModeCheck()
        self.progress = Progress()
        trace = requested()
        self._recorder = trace and StepRecorder(follower.job, follower.scaling, trace)
        self._recorded_job = follower.job

    def step(self, batch: GlobalBatch) -> StepResult:
        job, layers, scaling = self._follower.job, self._follower.layers, self._follower.scaling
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

    def _run(self, batch: GlobalBatch, lr: float) -> StepOutcome:
        job, engines = self._follower.job, self._follower.engines

        def run(observer: Observer | None = None) -> StepOutcome:
            return engines.run(lambda engine: engine.step(batch, lr, job.loss_scale, observer))

        if not self._recorder:
            return run()
        if job is not self._recorded_job:
            self._recorder.follow(job, self._follower.scaling)
            self._recorded_job = job
        return self._recorder.record(self.progress.step + 1, batch, lambda: engines.current, run)
