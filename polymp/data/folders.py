"""Walking a folder of data, through its links."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections import deque
from collections.abc import Iterable
from pathlib import Path

from polymp.data import clutter
from polymp.data.formats import RECORD_SUFFIXES, format_suffix
from polymp.errors import SetupError, printable
from polymp.support.storage import reason_of

_OWN_OUTPUT = "this run's own output or validation data"
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "eval", "evaluation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def data_files(
    root: Path, own_outputs: Iterable[Path], split: str | None
) -> tuple[list[Path], dict[Path, str]]:
    """Return a folder's data files in the order of their paths, and why each other is left out."""
    walk = _Walk(root, own_outputs)
    while walk.pending:
        walk.enter(walk.pending.popleft())
    left_out = walk.left_out | clutter.among_files(root, walk.files)
    left_out |= _other_splits(root, [file for file in walk.files if file not in left_out], split)
    return sorted(file for file in walk.files if file not in left_out), left_out


def _other_splits(root: Path, files: list[Path], wanted: str | None) -> dict[Path, str]:
    def split_of(file: Path) -> str | None:
        words = re.split("[^a-z]", str(file.relative_to(root)).lower())
        return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None)

    splits = {file: split_of(file) for file in files}
    if "train" not in splits.values():  # then "test_parser.py" or "road test.txt" is a document
        splits |= {file: None for file in files if format_suffix(file) not in RECORD_SUFFIXES}
    named = sorted(set(filter(None, splits.values())))
    if len(set(splits.values())) < 2:
        return {}
    if wanted == "train":
        others = [file for file, each in splits.items() if each not in (None, wanted)]
    elif wanted in named:
        others = [file for file, each in splits.items() if each != wanted]
    elif len(named) > 1:
        raise SetupError(
            f"{root} has the splits {', '.join(named)}. Give the file or folder of one."
        )
    else:
        others = []
    return dict.fromkeys(others, f"not the {wanted} split")


class _Walk:
    def __init__(self, root: Path, own_outputs: Iterable[Path]) -> None:
        self.pending = deque([root])
        self.files: list[Path] = []
        self.left_out: dict[Path, str] = {}
        self._root, self._real_root = root, _real(root)
        self._entered: set[Path] = set()
        # Data may lie inside the run's folder, which must not hide it.
        self._outputs = [
            each for each in map(_real, own_outputs) if not self._real_root.is_relative_to(each)
        ]
        self._printed_to: list[os.stat_result] = []
        for descriptor in (1, 2):  # as in `polymp train --data . > run.log`
            with contextlib.suppress(OSError):
                self._printed_to.append(os.fstat(descriptor))

    def enter(self, folder: Path) -> None:
        real = _real(folder)
        if real in self._entered:
            self.left_out[folder] = "a second path to a folder that is read"
            return
        self._entered.add(real)
        try:
            entries = sorted(folder.iterdir())
            if folder != self._root and (kind := clutter.of_folder(entries)):
                self.left_out[folder] = kind
                return
        except OSError as error:
            if folder == self._root:
                name = printable(str(folder))
                raise SetupError(f"Cannot read {name}: {reason_of(error)}.") from error
            self.left_out[folder] = clutter.unreadable(error)
            return
        for entry in entries:
            try:
                if reason := self._add(entry, real):
                    self.left_out[entry] = reason
            except OSError as error:
                is_broken = isinstance(error, FileNotFoundError) and entry.is_symlink()
                self.left_out[entry] = "a broken link" if is_broken else clutter.unreadable(error)

    def _add(self, entry: Path, real_parent: Path) -> str | None:
        """Add an entry to the files or to the pending folders, or return why it is left out."""
        if clutter.is_hidden(entry):
            return "hidden"
        status, is_link = entry.stat(), entry.is_symlink()
        real = _real(entry) if is_link else real_parent / entry.name
        if any(map(real.is_relative_to, self._outputs)):
            return _OWN_OUTPUT
        if stat.S_ISREG(status.st_mode):
            if any(os.path.samestat(status, each) for each in self._printed_to):
                return _OWN_OUTPUT
            self.files.append(entry)
        elif not stat.S_ISDIR(status.st_mode):
            return "a pipe, a socket or a device"
        elif real_parent.is_relative_to(real) or self._real_root.is_relative_to(real):
            return "a link to a folder that holds it"
        elif is_link:  # last, so that a folder which is also linked is read under its own name
            self.pending.append(entry)
        else:
            self.pending.appendleft(entry)
        return None


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises for a loop of links
