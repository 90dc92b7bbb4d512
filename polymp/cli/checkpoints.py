"""Where and when `polymp train` saves."""

from __future__ import annotations

import contextlib
import functools
import secrets
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import polymp
from polymp.checkpoint import folders
from polymp.cli.options import check_folder
from polymp.cli.run_lock import locked
from polymp.distributed.messages import all_gather_json, failing_together
from polymp.errors import SetupError, check_integer
from polymp.models.hub import has_own_weights

NEW_RUNS = Path("runs")


def check_saving(out: Path | None, saves: bool, every: int | None, keep: int) -> None:
    """Refuse flags for saving that would fail later."""
    check_integer("--keep", keep, 0)
    if every is not None:
        check_integer("--save-every", every)
    if not saves and (out or every):
        raise SetupError("--no-save goes with neither --out nor --save-every.")
    if out is not None:
        if has_own_weights(out):
            raise SetupError(f"--out is {out}, which is a model's folder. Choose another.")
        folders.check_free(out, max(folders.checkpoints(out), default=0) + 1)
    if saves:
        check_folder("--out", out or NEW_RUNS)


@contextlib.contextmanager
def new_run() -> Iterator[Path]:
    """Make and hold a folder for a run that was given none. Every rank calls it."""
    mesh, name = polymp.current_mesh(), f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    out = NEW_RUNS / all_gather_json(name, mesh.world_group)[0]
    with contextlib.ExitStack() as stack:
        with failing_together(mesh.world_group):
            stack.enter_context(locked(out, is_first_rank=mesh.rank == 0))
        with failing_together(mesh.world_group):
            if not out.is_dir():
                raise SetupError(f"Not every rank sees {out}. Give --out a shared folder.")
        yield out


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

    def __init__(
        self, out: Path, every: int | None, keep: int, last_step: int, include_frozen: bool
    ) -> None:
        self._out, self._every, self._keep, self._last_step = out, every, keep, last_step
        self._include_frozen, self._signal = include_frozen, 0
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
        save = functools.partial(
            trainer.save, self._out, extra=extra, include_frozen=self._include_frozen
        )
        if self.is_stopped() or trainer.steps == self._last_step:  # this one stays for good
            path = save()
            if polymp.current_mesh().rank == 0:
                folders.expire(self._out, self._keep)
            return path
        if self._every and trainer.steps % self._every == 0:
            return save(keep=self._keep or None)
        return None

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._signal = number
        # A scheduler may send SIGTERM to a rank and to its launcher, so only Ctrl-C escalates.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
