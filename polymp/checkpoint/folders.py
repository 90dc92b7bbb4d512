"""A run's folder, which holds a folder for each finished checkpoint."""

from __future__ import annotations

import re
from pathlib import Path

from polymp.checkpoint import manifest
from polymp.errors import SetupError
from polymp.support import storage

_FINISHED = re.compile(r"step-(\d+)")
_LEFT_OVER = re.compile(r"\.(step-\d+)\.[0-9a-f]{8}\.(partial|replaced|expired)")


def name_for(step: int) -> str:
    return f"step-{step:08d}"


def checkpoints(run: Path) -> dict[int, Path]:
    """By step, the oldest first."""
    found = {}
    for path in sorted(run.iterdir()) if run.is_dir() else ():
        if (match := _FINISHED.fullmatch(path.name)) and path.is_dir():
            found[int(match[1])] = path
        # A kill between the two renames of an overwrite leaves only the old one, set aside.
        elif (match := _LEFT_OVER.fullmatch(path.name)) and match[2] == "replaced":
            found.setdefault(int(match[1].removeprefix("step-")), path)
    return dict(sorted(found.items()))


def holds_checkpoint(folder: Path) -> bool:
    is_one = (folder / manifest.NAME).exists() or _FINISHED.fullmatch(folder.name)
    return bool(is_one or checkpoints(folder))


def find(folder: Path) -> Path:
    """The checkpoint itself, or a run's latest."""
    if not folder.is_dir() or not holds_checkpoint(folder):
        state = "holds no finished checkpoint" if folder.is_dir() else "is no folder"
        raise SetupError(f"{folder} {state}.")
    return next(reversed(checkpoints(folder).values()), folder)


def check_free(run: Path, step: int, overwrite: bool = False) -> None:
    """Refuse to save a step where it would replace another, or be hidden by a later one."""
    if run.exists() and not run.is_dir():
        raise SetupError(f"{run} is a file, not a folder for checkpoints.")
    if (run / manifest.NAME).exists():
        raise SetupError(f"{run} is one checkpoint. Save into the run's folder, {run.parent}.")
    last = max(checkpoints(run), default=-1)
    if last > step or (last == step and not overwrite):
        raise SetupError(
            f"{run} already holds step {last}, so step {step} cannot be saved there. "
            "Resume from it, or choose another folder."
        )


def begin(run: Path, step: int, overwrite: bool) -> Path:
    """A hidden folder for the ranks to write into."""
    check_free(run, step, overwrite)
    run.mkdir(parents=True, exist_ok=True)
    kept = checkpoints(run).values()
    for path in run.iterdir():
        if _LEFT_OVER.fullmatch(path.name) and path not in kept:
            storage.remove(path)
    draft = storage.hidden_beside(run / name_for(step), "partial")
    draft.mkdir()
    return draft


def finish(draft: Path, step: int, keep: int | None) -> None:
    run = draft.parent
    storage.publish(draft, run / name_for(step))
    storage.flush(run.resolve().parent)
    for old, path in list(checkpoints(run).items())[: -keep if keep else 0]:
        # Renamed first, so that a kill leaves no half of one under a checkpoint's name.
        storage.remove(path.rename(storage.hidden_beside(run / name_for(old), "expired")))
