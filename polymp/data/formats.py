"""Choosing the reader for one data file."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from polymp.data import signatures
from polymp.data.csv_files import csv_records
from polymp.data.json_files import json_records
from polymp.data.parquet_files import parquet_records
from polymp.data.records import PIECE_CHARACTERS, Record
from polymp.data.streams import COMPRESSED_SUFFIXES, opened, start_of
from polymp.errors import SetupError, printable

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
RECORD_SUFFIXES = (*_JSON_SUFFIXES, *_SEPARATORS, ".parquet")

_JSON_OBJECTS = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def format_suffix(path: Path) -> str:
    """Return the suffix that gives a file's format, such as ".csv" for "a.CSV.gz"."""
    is_compressed = path.suffix.lower() in COMPRESSED_SUFFIXES
    return (Path(path.stem) if is_compressed else path).suffix.lower()


def file_records(path: Path) -> Iterator[Record]:
    """Stream a file's records."""
    name, suffix = printable(str(path)), format_suffix(path)
    with opened(path, name) as stream:
        start = start_of(stream)
        if signatures.is_parquet(start, suffix):
            yield from parquet_records(stream, name)
            return
        if found := signatures.identify(start, suffix):
            raise SetupError(found.message(name))
        if suffix == ".parquet" and start:
            raise SetupError(
                f"{name} is not Parquet: it begins with {start[:20]!r}. "
                "Download it again, or give it the suffix of its format."
            )
        encoding = json.detect_encoding(start)
        # A name such as "train.gz" or "chats.jsonl.txt" does not give the format.
        begins_like_json = _JSON_OBJECTS.match(start.decode(encoding, "ignore"))
        with io.TextIOWrapper(stream, encoding) as file:
            try:
                if suffix in _JSON_SUFFIXES or begins_like_json:
                    yield from json_records(file, name)
                elif suffix in _SEPARATORS:
                    yield from csv_records(file, name, _SEPARATORS[suffix])
                else:
                    yield from _plain_text(file, name)
            except UnicodeDecodeError as error:
                near = error.object[max(error.start - 20, 0) : error.end]
                raise SetupError(
                    f"{name} is not {error.encoding} text, at {near!r}. Save it as UTF-8."
                ) from error


def _plain_text(file: TextIO, name: str) -> Iterator[Record]:
    for number, piece in enumerate(iter(lambda: file.read(PIECE_CHARACTERS), "")):
        if "\0" in piece:
            raise SetupError(signatures.NUL_BYTES.message(name))
        yield Record(name, piece, continues=number > 0)
