"""Where and when `polymp train` saves."""

from __future__ import annotations

import signal
from pathlib import Path
from types import FrameType
from typing import Any

import polymp
from polymp.checkpoint import folders
from polymp.cli.options import check_folder
from polymp.distributed.messages import all_gather_json
from polymp.errors import SetupError, check_integer


def check_saving(out: Path | None, every: int | None, keep: int) -> None:
    """Refuse flags for saving that would fail later."""
    check_integer("--keep", keep, 0)
    if every is not None:
        check_integer("--save-every", every)
        if out is None:
            raise SetupError("--save-every needs --out, the folder to save in.")
    if out is not None:
        folders.check_free(out, max(folders.checkpoints(out), default=0) + 1)
        check_folder("--out", out)


def check_one_run(out: Path, resumed: Path | None) -> None:
    """Refuse to mix two runs in one folder. `resumed` is the latest checkpoint of `--resume`."""
    last, latest = max(folders.checkpoints(out).items(), default=(-1, None))
    if latest and not (resumed and latest.samefile(resumed)):
        raise SetupError(
            f"--out is {out}, which holds step {last} of a run. Go on with --resume {out}, or "
            "choose another folder."
        )


class Saver:
    """Saves a checkpoint when one is due, and after the step in which any rank was told to stop."""

    def __init__(self, out: Path, every: int | None, keep: int, last_step: int) -> None:
        self._out, self._every, self._keep, self._last_step = out, every, keep, last_step
        self._signal = 0
        self.stopped_by = 0
        """The number of the signal, once every rank knows of it."""
        is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        for number in (signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (not is_under_nohup)):
            signal.signal(number, self._on_signal)

    def is_stopped(self) -> bool:
        """Whether any rank has been told to stop. Every rank calls it."""
        self.stopped_by = max(all_gather_json(self._signal, polymp.current_mesh().world_group))
        return bool(self.stopped_by)

    def after_step(self, trainer: polymp.Trainer, extra: dict[str, Any]) -> Path | None:
        """Save if it is time to, and return the checkpoint's path. Every rank calls it."""
        is_due = self._every and trainer.steps % self._every == 0
        if not (self.is_stopped() or is_due or trainer.steps == self._last_step):
            return None
        return trainer.save(self._out, keep=self._keep or None, extra=extra)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signal = number
        # A scheduler may send SIGTERM to a rank and to its launcher, so only Ctrl-C escalates.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
