"""The steps of `polymp train`, with validation and saving between them."""

from __future__ import annotations

import itertools
import time
from dataclasses import dataclass
from typing import Any

import polymp
from polymp.cli.checkpoints import Saver
from polymp.cli.evaluate import mean_loss
from polymp.cli.report import Report
from polymp.data.batches import Batching, Sequences


@dataclass
class TrainingLoop:
    """Trains up to `last_step`, or until the saver is stopped."""

    trainer: polymp.Trainer
    training: Sequences
    validation: Sequences | None
    saver: Saver | None
    batching: Batching
    seed: int
    last_step: int
    eval_every: int | None

    def run(self, report: Report, seen: int, extra: dict[str, Any]) -> None:
        """Go on after `seen` sequences. Each checkpoint gets `extra`, and that number."""
        first = self.trainer.steps + 1
        if first == 1 and (loss := self._validate(report)) is not None:
            report.initial_validation(loss)
        for step in range(first, self.last_step + 1):
            started = time.perf_counter()
            indices = self.training.training_order(self.seed, seen, self.batching.size)
            result = self.trainer.step(self.training.batch(indices, self.batching))
            seen, seconds = seen + len(indices), time.perf_counter() - started
            is_due = step % (self.eval_every or self.last_step) == 0 or step == self.last_step
            val_loss = self._validate(report) if is_due else None
            report.step(step, result, self.training.tokens(indices), seconds, val_loss)
            if step == first:
                report.plan(self.trainer.plan())
            position = {**extra, "sequences": seen}
            if self.saver and (path := self.saver.after_step(self.trainer, position)):
                report.notice(f"Saved step {step}: {path}")
                if self.saver.stopped_by:
                    return

    def _validate(self, report: Report) -> float | None:
        """Return the validation loss, unless a signal asks to save without delay."""
        if self.validation is None:
            return None
        saver = self.saver
        report.validating()
        batches = self.validation.evaluation_batches(self.batching)
        in_time = itertools.takewhile(lambda _: not (saver and saver.is_stopped()), batches)
        loss, _ = mean_loss(self.trainer, in_time)
        return None if saver and saver.stopped_by else loss
