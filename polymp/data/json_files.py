"""Reading JSON Lines, and files that hold one JSON value."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from typing import TextIO

from polymp.data.records import RECORD_CHARACTERS, Record
from polymp.data.streams import check_line, numbered_lines
from polymp.errors import SetupError

WHOLE_CHARACTERS = 2**28
"""The limit of a file that is one JSON array or object, which is parsed in memory."""


def json_records(file: TextIO, name: str) -> Iterator[Record]:
    """Yield the lines of JSON Lines, the items of an array, or a file's one object."""
    number, line = 1, file.readline(RECORD_CHARACTERS)
    while line.isspace():
        number, line = number + 1, file.readline(RECORD_CHARACTERS)
    # Both suffixes are used for both forms, so the first line decides.
    if line.lstrip().startswith("[") or line.rstrip().endswith(("{", "[")):
        value = _parsed(_whole(line, file, name), name, number)
        if isinstance(value, list):
            yield from (Record(f"{name}, item {at}", item) for at, item in enumerate(value, 1))
        else:
            yield Record(f"{name}, line {number}", value)
        return
    check_line(line, name, number)
    for at, text in itertools.chain([(number, line)], numbered_lines(file, name, number + 1)):
        if text.strip():
            yield Record(f"{name}, line {at}", _parsed(text.rstrip("\n"), name, at))


def _whole(first_line: str, file: TextIO, name: str) -> str:
    pieces, size = [first_line], len(first_line)
    while size <= WHOLE_CHARACTERS and (piece := file.read(2**20)):
        pieces.append(piece)
        size += len(piece)
    if size > WHOLE_CHARACTERS:
        raise SetupError(
            f"{name} is one JSON value past the limit of {WHOLE_CHARACTERS:,} characters. "
            "Convert it to JSON Lines, which are streamed: jq -c '.[]' data.json > data.jsonl"
        )
    return "".join(pieces)


def _parsed(text: str, name: str, first_line: int) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        raise SetupError(
            f"{name}, line {first_line + error.lineno - 1}, is not valid JSON: "
            f"{error.msg.removesuffix(' at')} at column {error.colno}, near {near!r}. "
            "The file must be one JSON array, or have one object or string on each line."
        ) from error
    except (ValueError, RecursionError) as error:
        reason = "it nests too deeply" if isinstance(error, RecursionError) else error
        raise SetupError(f"{name}, line {first_line}, is not valid JSON: {reason}.") from error
