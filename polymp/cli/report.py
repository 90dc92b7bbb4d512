"""What `polymp train` shows and logs."""

from __future__ import annotations

import contextlib
import json
import math
from datetime import timedelta
from pathlib import Path
from typing import IO, Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from polymp.cli.tensorboard import Scalars
from polymp.support.listing import abridged
from polymp.training.results import StepResult

_LINES_WITHOUT_A_TERMINAL = 10


def _open_log(log: Path, first: int) -> IO[str]:
    """A resumed run adds to the log. A kill may have cut the last line short."""
    is_cut = first > 1 and log.is_file() and log.read_bytes()[-1:] not in (b"", b"\n")
    file = log.open("a" if first > 1 else "w", buffering=1)
    file.write("\n" * is_cut)
    return file


class Report(contextlib.ExitStack):
    def __init__(
        self, first: int, steps: int, log: Path | None, tensorboard: Path | None, silent: bool
    ) -> None:
        super().__init__()
        self._first, self._steps, self._silent = first, steps, silent
        self._console = Console(stderr=True, quiet=silent, soft_wrap=True, highlight=False)
        self._log: IO[str] | None = None
        if log and not silent:
            self._log = self.enter_context(_open_log(log, first))
        self._scalars: Scalars | None = None
        if tensorboard and not silent:
            self._scalars = self.enter_context(contextlib.closing(Scalars(tensorboard, first)))
        self._bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}"),
            console=self._console,
            disable=silent or not self._console.is_terminal,
        )
        self._task = self._bar.add_task("first step", total=steps, completed=first - 1)
        if not self._bar.disable:
            self.enter_context(self._bar)
            self._console.show_cursor()  # a rank that is killed could not bring it back
        self._first_loss = math.nan
        self._seconds = 0.0

    def notice(self, text: str) -> None:
        self._console.print(text, markup=False)

    def plan(self, plan: dict[str, Any]) -> None:
        self._write({"plan": plan})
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

    def step(self, step: int, result: StepResult, seconds: float) -> None:
        fields = ("loss", "lr", "grad_norm", "loss_scale", "skipped")
        values = {name: getattr(result, name) for name in fields}
        # JSON has no infinity or NaN.
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        self._write({"step": step, **finite, "seconds": seconds})
        if self._scalars:
            self._scalars.write(step, {**values, "seconds": seconds})
        if step == self._first:
            self._first_loss = result.loss
        # The first step may include compiling, so it does not enter the average.
        self._seconds = seconds if step <= self._first + 1 else 0.9 * self._seconds + 0.1 * seconds
        left = timedelta(seconds=round(self._seconds * (self._steps - step)))
        status = (
            f"loss {result.loss:.4f}  {result.count / self._seconds:,.0f} tokens/s  {left} left"
        )
        self._bar.update(self._task, completed=step, description=status)
        if self._bar.disable and step % math.ceil(self._steps / _LINES_WITHOUT_A_TERMINAL) == 0:
            self.notice(f"{step}/{self._steps}  {status}")
        if step == self._steps and not self._silent:
            if not self._bar.disable:
                self._bar.stop()
            start = f"{self._first_loss:.4f} at step {self._first}"
            print(f"loss {start}, {result.loss:.4f} at step {step}")

    def _write(self, record: dict[str, Any]) -> None:
        if self._log:
            print(json.dumps(record), file=self._log)
