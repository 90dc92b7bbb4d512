"""Opening a data file as a stream of bytes, of text or of lines."""

from __future__ import annotations

import contextlib
import importlib
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from polymp.data.records import RECORD_CHARACTERS
from polymp.errors import SetupError
from polymp.support.storage import reason_of

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz")

# By module. Each is imported on use, because some builds of Python lack bz2 or lzma.
_COMPRESSIONS = {"gzip": rb"\x1f\x8b", "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)", "lzma": rb"\xfd7zXZ\0"}


@contextlib.contextmanager
def opened(path: Path, name: str) -> Iterator[io.BufferedReader]:
    """Open a file or a pipe, and decompress it as it is read if it is compressed."""
    try:
        with path.open("rb") as file:
            start = start_of(file)
            packers = [module for module, mark in _COMPRESSIONS.items() if re.match(mark, start)]
            with _unpacked(file, packers[0], name) if packers else file as stream:
                yield stream
    except OSError as error:
        raise SetupError(f"Cannot read {name}: {reason_of(error)}.") from error


@contextlib.contextmanager
def _unpacked(file: io.BufferedReader, packer: str, name: str) -> Iterator[io.BufferedReader]:
    try:
        module = importlib.import_module(packer)
    except ImportError as error:
        raise SetupError(
            f"{name} is compressed, and this Python was built without {packer}. Unpack the file."
        ) from error
    try:
        with module.open(file) as stream:
            yield stream
    except (OSError, EOFError, zlib.error, getattr(module, "LZMAError", OSError)) as error:
        raise SetupError(
            f"Cannot decompress {name}, which is damaged or cut short: {reason_of(error)}. "
            "Copy or download it again."
        ) from error


def start_of(stream: io.BufferedReader) -> bytes:
    """Return a stream's first bytes and leave them unread, since a pipe cannot be rewound."""
    return stream.peek(4096)[:4096]


def numbered_lines(file: TextIO, name: str, first: int = 1) -> Iterator[tuple[int, str]]:
    """Yield each line after its number, and refuse a long one without reading all of it."""
    for number, line in enumerate(iter(lambda: file.readline(RECORD_CHARACTERS), ""), first):
        check_line(line, name, number)
        yield number, line


def check_line(line: str, name: str, number: int) -> None:
    if len(line) >= RECORD_CHARACTERS:
        raise SetupError(
            f"{name}, line {number}, is past the limit of {RECORD_CHARACTERS:,} characters. "
            "Split it into several records."
        )
