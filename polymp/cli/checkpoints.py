"""When `polymp train` saves, and what it takes from the checkpoint that it resumes."""

from __future__ import annotations

import signal
from pathlib import Path
from types import FrameType
from typing import Any

import typer

import polymp
from polymp.checkpoint import folders
from polymp.checkpoint.manifest import Manifest
from polymp.cli.options import check_folder
from polymp.distributed.messages import all_gather_json
from polymp.errors import SetupError, check_integer

# A resumed run inherits the flags that decide what is learnt. The layout's flags are given anew.
REMEMBERED = (
    "data", "model", "steps", "batch", "seq_len", "lr", "schedule", "warmup", "clip", "seed",
    "precision", "fp8_scaling", "fp8_reduce",
)  # fmt: skip
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def recall_flags(context: typer.Context, resume: Path | None) -> Path | None:
    """Find the checkpoint to resume, and make the flags of its run the defaults of this one."""
    if resume is None:
        return None
    checkpoint = folders.find(resume)
    flags = Manifest.read(checkpoint).extra.get("flags")
    if isinstance(flags, dict):
        context.default_map = {k: v for k, v in flags.items() if k in REMEMBERED and v is not None}
    return checkpoint


def check_saving(out: Path | None, every: int | None, keep: int, resume: Path | None) -> None:
    """Refuse flags for saving that would fail later, or would mix two runs in one folder."""
    check_integer("--keep", keep, 0)
    if every is not None:
        check_integer("--save-every", every)
        if out is None:
            raise SetupError("--save-every needs --out, the folder to save in.")
    if out is None:
        return
    last, latest = max(folders.checkpoints(out).items(), default=(-1, None))
    if latest and not (resume and latest.samefile(resume)):
        raise SetupError(
            f"--out is {out}, which holds step {last} of a run. Go on with --resume {out}, or "
            "choose another folder."
        )
    folders.check_free(out, last + 1)
    check_folder("--out", out)


class Saver:
    """Saves a checkpoint when one is due, and after the step in which any rank was told to stop."""

    def __init__(self, out: Path, every: int | None, keep: int, last_step: int) -> None:
        self._out, self._every, self._keep, self._last_step = out, every, keep, last_step
        self._signal = 0
        self.stopped_by = 0
        """The number of the signal, once every rank knows of it."""
        for number in _SIGNALS:
            signal.signal(number, self._on_signal)

    def after_step(self, trainer: polymp.Trainer, extra: dict[str, Any]) -> Path | None:
        """Save if it is time to, and return the checkpoint's path. Every rank calls it."""
        self.stopped_by = max(all_gather_json(self._signal, polymp.current_mesh().world_group))
        is_due = self._every and trainer.steps % self._every == 0
        if not (is_due or self.stopped_by or trainer.steps == self._last_step):
            return None
        return trainer.save(self._out, keep=self._keep or None, extra=extra)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signal = number
        # A scheduler may send SIGTERM to a rank and to its launcher, so only Ctrl-C escalates.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
