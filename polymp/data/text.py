"""Reading text files, JSON Lines and folders of them, a piece at a time."""

from __future__ import annotations

import codecs
import contextlib
import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from polymp.errors import SetupError
from polymp.support.storage import reason_of

_PIECE = 2**18
_LINE_CHARACTERS = 2**26
_BETWEEN_DOCUMENTS = "\n\n"
_SYSTEM_FILES = {"__MACOSX", "Thumbs.db", "desktop.ini"}
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def default_text() -> str:
    """Return Python's own help topics, a text that needs no download."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def text_pieces(path: Path) -> Iterator[str]:
    """Yield a file's or folder's text, with plain line ends and a blank line between documents."""
    is_first = True
    for file in _files(path):
        is_empty = True
        for starts_document, piece in _read(file):
            if starts_document and not is_first:
                yield _BETWEEN_DOCUMENTS
            yield piece
            is_first = is_empty = False
        if is_empty and file != path:
            print(f"polymp: {file} is empty.", file=sys.stderr)
    if is_first:
        raise SetupError(f"{path} is empty.")


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file()
        and not any(
            part[0] == "." or part in _SYSTEM_FILES for part in file.relative_to(path).parts
        )
    ]


def _read(path: Path) -> Iterator[tuple[bool, str]]:
    """Yield the pieces of a file's text, each after a flag for whether it starts a document."""
    with _opened(path) as file:
        if path.suffix.lower() in (".jsonl", ".ndjson"):
            yield from ((True, text) for text in _records(file, path) if text)
            return
        for number, piece in enumerate(iter(lambda: file.read(_PIECE), "")):
            if "\0" in piece:
                raise SetupError(
                    f"{path} holds NUL bytes: it is binary, or UTF-16 without a byte-order mark. "
                    "Save it as UTF-8."
                )
            yield number == 0, piece


def _records(file: TextIO, path: Path) -> Iterator[str]:
    """Yield the text of each record of a JSON Lines file."""
    for number, line in enumerate(iter(lambda: file.readline(_LINE_CHARACTERS), ""), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number},"
        if len(line) == _LINE_CHARACTERS:
            raise SetupError(f"{where} is past the limit of {_LINE_CHARACTERS:,} characters.")
        try:
            record = json.loads(line)
            text = record.get("text") if isinstance(record, dict) else record
            if isinstance(text, str):
                text.encode()  # JSON can spell half a surrogate pair, which is no text
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise SetupError(f"{where} is not valid JSON text: {reason}.") from error
        if not isinstance(text, str):
            keys = f" Its keys: {list(record)[:12]}." if isinstance(record, dict) else ""
            raise SetupError(f'{where} has no string under "text".{keys}')
        yield text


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
