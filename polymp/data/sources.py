"""The file or folder that `--data` names, as a stream of records."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from polymp.data.folders import data_files
from polymp.data.formats import file_records
from polymp.data.records import Record
from polymp.errors import SetupError, printable
from polymp.support.listing import abridged

__all__ = ["Record", "Source"]

_NAMES_SHOWN = 6


class Source:
    """The data files of one path, and what was left out of it. Messages call it `name`."""

    def __init__(self, path: Path, files: list[Path], left_out: dict[Path, str]) -> None:
        self.name = printable(str(path))
        self._path, self._files, self._left_out = path, files, left_out

    @staticmethod
    def find(path: Path, own_outputs: Iterable[Path] = (), split: str | None = None) -> Source:
        """List the files to read. A file that `path` itself names is always read.

        Of a folder, `own_outputs` are left out, and the files of a data set's other splits than
        `split`, which is "train" or "validation". Without one, several splits are refused.
        """
        if not os.path.isdir(path):
            return Source(path, [path], {})
        source = Source(path, *data_files(path, own_outputs, split))
        if not source._files:
            state = "holds no data file" if source._left_out else "is empty"
            raise SetupError(" ".join([f"{source.name} {state}.", *source.notices()]))
        return source

    def records(self) -> Iterator[Record]:
        """Stream the records of every file. A pipe can be read only once."""
        for file in self._files:
            record = None
            for record in file_records(file):
                yield record
            if record is None and file != self._path:
                self._left_out[file] = "empty"

    def notices(self) -> list[str]:
        """Say what was read, and what was left out and why. Reading the records may add to it."""
        notices = []
        read = [file for file in self._files if file not in self._left_out and file != self._path]
        if read:
            count = f"{len(read):,} file{'s' * (len(read) > 1)}"
            notices.append(f"Read {count} of {self.name}: {self._listed(read)}")
        by_reason: dict[str, list[Path]] = {}
        for path, reason in sorted(self._left_out.items()):
            by_reason.setdefault(reason, []).append(path)
        for reason, paths in by_reason.items():
            count = f" ({len(paths):,} in all)" * (len(paths) > _NAMES_SHOWN)
            notices.append(f"Left out {self._listed(paths)}{count}: {reason}.")
        return notices

    def _listed(self, paths: list[Path]) -> str:
        shown = paths[: _NAMES_SHOWN + 1]
        return abridged([str(each.relative_to(self._path)) for each in shown], _NAMES_SHOWN)
