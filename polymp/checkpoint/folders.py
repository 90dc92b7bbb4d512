"""Finding, adding and expiring the checkpoints in a run's folder, where each has a subfolder."""

from __future__ import annotations

import re
from pathlib import Path

from polymp.checkpoint import manifest
from polymp.errors import SetupError
from polymp.support import storage

PERIODIC = "periodic"
"""An empty file in each checkpoint that a later save may delete."""
_OWN_FILES = manifest.NAME, "rank-*.safetensors", PERIODIC, f"{manifest.ATTACHMENTS}/**/*"
_FINISHED = re.compile(r"step-(\d+)")
_LEFT_OVER = re.compile(r"\.(step-\d+)\.[0-9a-f]{8}\.(partial|replaced|expired)")


def name_for(step: int) -> str:
    return f"step-{step:08d}"


def checkpoints(run_folder: Path) -> dict[int, Path]:
    """Return a run's finished checkpoints by step, the oldest first."""
    found = {}
    for path in sorted(run_folder.iterdir()) if run_folder.is_dir() else ():
        if (match := _FINISHED.fullmatch(path.name)) and path.is_dir():
            found[int(match[1])] = path
        # Where an overwrite takes two renames, a kill between them leaves only the old one.
        elif (match := _LEFT_OVER.fullmatch(path.name)) and match[2] == "replaced":
            found.setdefault(int(match[1].removeprefix("step-")), path)
    return dict(sorted(found.items()))


def holds_checkpoint(folder: Path) -> bool:
    """Whether the folder is a checkpoint, or a run's folder with at least one."""
    is_one = (folder / manifest.NAME).exists() or _FINISHED.fullmatch(folder.name)
    return bool(is_one or checkpoints(folder))


def find(folder: Path) -> Path:
    """Return the latest checkpoint of a run's folder, or the folder itself if it is one."""
    if not folder.is_dir() or not holds_checkpoint(folder):
        state = "holds no finished checkpoint" if folder.is_dir() else "is no folder"
        raise SetupError(f"{folder} {state}.")
    return next(reversed(checkpoints(folder).values()), folder)


def check_free(run_folder: Path, step: int, overwrite: bool = False) -> None:
    """Refuse to save a step where it would replace another, or be hidden by a later one."""
    if run_folder.exists() and not run_folder.is_dir():
        raise SetupError(f"{run_folder} is a file, not a folder for checkpoints.")
    if (run_folder / manifest.NAME).exists():
        raise SetupError(
            f"{run_folder} is one checkpoint. Save into the run's folder, {run_folder.parent}."
        )
    last = max(checkpoints(run_folder), default=-1)
    if last > step or (last == step and not overwrite):
        raise SetupError(
            f"{run_folder} already holds step {last}, so step {step} cannot be saved there. "
            "Resume from it, or choose another folder."
        )


def begin(run_folder: Path, step: int, overwrite: bool) -> Path:
    """Clear away what interrupted saves left, and make a hidden folder for the ranks to fill."""
    check_free(run_folder, step, overwrite)
    storage.check_replaceable(run_folder / name_for(step), overwrite, _OWN_FILES)
    run_folder.mkdir(parents=True, exist_ok=True)
    kept = checkpoints(run_folder).values()
    for path in run_folder.iterdir():
        if _LEFT_OVER.fullmatch(path.name) and path not in kept:
            storage.remove(path)
    draft = storage.hidden_beside(run_folder / name_for(step), "partial")
    draft.mkdir()
    return draft


def finish(draft: Path, step: int, keep: int | None) -> None:
    """Publish the draft as the step's checkpoint. With `keep`, it is one of those that rotate."""
    run_folder = draft.parent
    if keep:
        (draft / PERIODIC).touch()
    storage.publish(draft, run_folder / name_for(step))
    storage.flush(run_folder.resolve().parent)
    expire(run_folder, keep)


def expire(run_folder: Path, keep: int | None) -> None:
    """Delete the periodic checkpoints before the `keep` latest, unless a user has added files."""
    for old, path in list(checkpoints(run_folder).items())[: -keep if keep else 0]:
        if (path / PERIODIC).exists() and not storage.foreign_files(path, _OWN_FILES):
            # Rename first, so that a kill leaves no half-deleted folder under a checkpoint's name.
            hidden = storage.hidden_beside(run_folder / name_for(old), "expired")
            storage.remove(path.rename(hidden))
