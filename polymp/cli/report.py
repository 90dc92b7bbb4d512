"""What `polymp train` shows and logs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from polymp.cli.logs import JsonLog, Log, TensorBoardLog
from polymp.errors import printable
from polymp.support.listing import abridged
from polymp.support.storage import reason_of
from polymp.training.results import StepResult

_LINES_WITHOUT_A_TERMINAL = 10


class Report(contextlib.ExitStack):
    """Notices, progress and logs. A log that cannot be written is given up, and the run goes on."""

    def __init__(self, steps: int, silent: bool) -> None:
        super().__init__()
        self._first, self._steps, self._silent = 1, steps, silent
        self._console = Console(stderr=True, quiet=silent, soft_wrap=True, highlight=False)
        self._logs: dict[str, Log] = {}
        self.failures: list[str] = []
        """A sentence for each log that was given up."""
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            console=self._console,
            disable=silent or not self._console.is_terminal,
        )
        self._first_loss, self._seconds, self._tokens = math.nan, 0.0, 0.0
        self._val_losses: dict[int, float] = {}

    def begin(self, first: int, log: Path | None, tensorboard: Path | None) -> None:
        """Open the logs and show the progress, for a run whose next step is `first`."""
        self._first = first
        self._open("--log", JsonLog, log)
        self._open("--tensorboard", TensorBoardLog, tensorboard)
        self._task = self._bar.add_task("first step", total=self._steps, completed=first - 1)
        if not self._bar.disable:
            self.enter_context(self._bar)
            self._console.show_cursor()  # a rank that is killed could not bring it back

    def notice(self, text: str) -> None:
        self._console.print(printable(text), markup=False, emoji=False)

    def plan(self, plan: dict[str, Any]) -> None:
        self._tell_logs(lambda log: log.plan(plan))
        layout = ", ".join(f"{key} {plan[key]}" for key in ("dp", "tp", "pp", "zero"))
        layout += ", sequence parallel" if plan["sequence_parallel"] else ""
        support = "".join(f"; {feature} {level}" for feature, level in plan["support"].items())
        held = ", ".join(
            f"{size / 2**20:,.1f} MiB of {name}"
            for name, size in (
                ("weights", plan["weight_bytes"]),
                ("gradients", plan["gradient_bytes"]),
                ("optimizer state", plan["optimizer_bytes"]),
            )
            if size is not None
        )
        engine = f"{plan['backend']}, {plan['engine']} engine, {plan['precision']}"
        self.notice(f"Plan: {engine}, {layout}{support}")
        if plan["compiled"] and plan["engine"] == "eager":
            replayed = "; the step is replayed as a CUDA graph" * plan["replayed"]
            self.notice(f"Compiled: {abridged(plan['compiled'], 3)}{replayed}")
        self.notice(f"Rank 0 holds {held}")

    def validating(self) -> None:
        self._bar.update(self._task, description="validating")

    def initial_validation(self, loss: float) -> None:
        """Report the validation loss of the weights that the run starts from."""
        self._val_losses[0] = loss
        self._tell_logs(lambda log: log.initial_validation(loss))
        self.notice(f"0/{self._steps}  val loss {loss:.4f}")
        self._bar.update(self._task, description="first step")

    def step(
        self, step: int, result: StepResult, tokens: int, seconds: float, val_loss: float | None
    ) -> None:
        fields = ("loss", "lr", "grad_norm", "loss_scale", "skipped")
        values = {name: getattr(result, name) for name in fields} | {"seconds": seconds}
        if val_loss is not None:
            values["val_loss"] = self._val_losses[step] = val_loss
        self._tell_logs(lambda log: log.step(step, values))
        self._show(step, result, tokens, seconds)

    def _show(self, step: int, result: StepResult, tokens: int, seconds: float) -> None:
        if step == self._first:
            self._first_loss = result.loss
        # The first step may include compiling, so it does not enter the averages.
        share = 1.0 if step <= self._first + 1 else 0.1
        self._seconds += share * (seconds - self._seconds)
        self._tokens += share * (tokens - self._tokens)
        left = timedelta(seconds=round(self._seconds * (self._steps - step)))
        losses, pace = f"loss {result.loss:.4f}", f"{self._tokens / self._seconds:,.0f} tokens/s"
        validated = list(self._val_losses.items())
        latest = f"  val loss {validated[-1][1]:.4f}" if validated else ""
        status = f"{losses}{latest}  {pace}  {left} left"
        self._bar.update(self._task, completed=step, description=status)
        is_due = step % math.ceil(self._steps / _LINES_WITHOUT_A_TERMINAL) == 0
        if step in self._val_losses:
            self.notice(f"{step}/{self._steps}  {status}")
        elif self._bar.disable and is_due:
            self.notice(f"{step}/{self._steps}  {losses}  {pace}  {left} left")
        if step == self._steps and not self._silent:
            if not self._bar.disable:
                self._bar.stop()
            print(_summary("loss", [(self._first, self._first_loss), (step, result.loss)]))
            if validated:
                print(_summary("val loss", validated[:1] + validated[1:][-1:]))

    def _open(self, flag: str, kind: type[Log], path: Path | None) -> None:
        with self._writing(flag):
            if path and not self._silent:
                self._logs[flag] = log = kind(path, self._first)
                self.callback(_close, log)

    def _tell_logs(self, tell: Callable[[Log], None]) -> None:
        for flag, log in list(self._logs.items()):
            with self._writing(flag):
                tell(log)

    @contextlib.contextmanager
    def _writing(self, flag: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._logs.pop(flag, None)
            self.failures.append(failure := f"{flag} cannot be written: {reason_of(error)}.")
            self.notice(f"Warning: {failure} The run goes on without it.")


def _close(log: Log) -> None:
    with contextlib.suppress(OSError):  # each write is flushed, so that failure is known already
        log.close()


def _summary(name: str, losses: list[tuple[int, float]]) -> str:
    return f"{name} " + ", ".join(f"{loss:.4f} at step {step}" for step, loss in losses)
