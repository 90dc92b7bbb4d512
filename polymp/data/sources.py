"""The file or folder that `--data` names, as a stream of records."""

from __future__ import annotations

import codecs
import contextlib
import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from polymp.data.records import Record
from polymp.errors import SetupError
from polymp.support.listing import abridged
from polymp.support.storage import reason_of

__all__ = ["Record", "Source"]

_PIECE = 2**18
_LINE_CHARACTERS = 2**26
_SYSTEM_FILES = {"__MACOSX", "Thumbs.db", "desktop.ini"}
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Source:
    """The data files of one path. Messages call it `name`."""

    def __init__(self, name: str, files: list[Path]) -> None:
        self.name, self._files = name, files
        self._empty: list[str] = []

    @staticmethod
    def find(path: Path, own_outputs: Iterable[Path] = ()) -> Source:
        """List the files to read, without those in `own_outputs`."""
        if not path.is_dir():
            return Source(str(path), [path])
        outputs = [each.resolve() for each in own_outputs]
        files = [
            file
            for file in sorted(path.rglob("*"))
            if file.is_file()
            and not any(map(file.resolve().is_relative_to, outputs))
            and not any(
                part[0] == "." or part in _SYSTEM_FILES for part in file.relative_to(path).parts
            )
        ]
        return Source(str(path), files)

    def records(self) -> Iterator[Record]:
        """Stream the records of every file. A pipe can be read only once."""
        for file in self._files:
            record = None
            for record in _read(file):
                yield record
            if record is None:
                self._empty.append(str(file))

    def notices(self) -> list[str]:
        """Say what was read and what was left out. Call this after reading the records."""
        return [f"Left out as empty: {abridged(self._empty)}."] if self._empty else []


def _read(path: Path) -> Iterator[Record]:
    with _opened(path) as file:
        if path.suffix.lower() in (".jsonl", ".ndjson"):
            yield from _json_lines(file, path)
            return
        for number, piece in enumerate(iter(lambda: file.read(_PIECE), "")):
            if "\0" in piece:
                raise SetupError(
                    f"{path} holds NUL bytes: it is binary, or UTF-16 without a byte-order mark. "
                    "Save it as UTF-8."
                )
            yield Record(str(path), piece, continues=number > 0)


def _json_lines(file: TextIO, path: Path) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: file.readline(_LINE_CHARACTERS), ""), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        if len(line) == _LINE_CHARACTERS:
            raise SetupError(f"{where}, is past the limit of {_LINE_CHARACTERS:,} characters.")
        try:
            yield Record(where, json.loads(line))
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise SetupError(f"{where}, is not valid JSON text: {reason}.") from error


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    """Open a text file in the encoding that its byte-order mark gives, or else as UTF-8."""
    try:
        with path.open("rb") as raw:
            start = raw.peek(4)
            named = (name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark))
            yield io.TextIOWrapper(raw, next(named, "utf-8-sig"))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {reason_of(error)}.") from error
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end]
        raise SetupError(
            f"{path} is not {error.encoding} text, at {near!r}. Save it as UTF-8."
        ) from error
