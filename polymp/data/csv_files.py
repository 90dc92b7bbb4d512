"""Reading CSV and TSV files."""

from __future__ import annotations

import contextlib
import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import TextIO

from polymp.data.records import RECORD_CHARACTERS, Record, check_columns, has_data_field
from polymp.data.streams import numbered_lines
from polymp.errors import SetupError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_TITLE_LINES = 20


def csv_records(file: TextIO, name: str, usual_separator: str) -> Iterator[Record]:
    """Yield each row as a dict under the header's names, and skip the empty rows."""
    lines = _lines(file, name)
    first = next((each for each in lines if each[1].strip(_SEPARATORS + ' "\n')), None)
    if first is None:
        return
    number, line = first
    separator = _separator_of(line, usual_separator)
    if separator is None:
        _refuse_title(itertools.islice(lines, _TITLE_LINES), name, number, usual_separator)
        separator = max(usual_separator + _SEPARATORS, key=line.count)
    if separator not in line:  # a program that separates with ";" leaves a comma unquoted
        separator = _NO_SEPARATOR
    # A space that starts a cell belongs to the text, unless the header is spaced in the same way.
    is_spaced = line.count(separator) == line.count(separator + " ") > 0
    texts = itertools.chain([line], (text for _, text in lines))
    rows = _rows(texts, separator, is_spaced, name, number)
    _, header = next(rows)
    check_columns(header, name)
    for where, cells in rows:
        # Files that were joined end to end repeat their header.
        if not any(map(str.strip, cells)) or (cells == header and len(header) > 1):
            continue
        if len(cells) != len(header):
            raise SetupError(
                f"{where}, has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header has "
                f"{len(header)}. Give each row a cell for each column, and put double quotes "
                f"around a cell that holds {separator!r} or a line break."
            )
        yield Record(where, dict(zip(header, cells, strict=True)))


def _lines(file: TextIO, name: str) -> Iterator[tuple[int, str]]:
    for number, line in numbered_lines(file, name):
        if "\0" in line:  # csv refuses it only before Python 3.11
            raise SetupError(f"{name}, line {number}, holds a NUL byte. Delete it.")
        yield number, line


def _separator_of(line: str, usual: str) -> str | None:
    """Return the separator with which this line is a header that names a column of data."""
    for separator in usual + _SEPARATORS:
        with contextlib.suppress(csv.Error):
            if has_data_field(next(csv.reader([line], delimiter=separator, skipinitialspace=True))):
                return separator
    return None


def _refuse_title(lines: Iterable[tuple[int, str]], name: str, first: int, usual: str) -> None:
    # Skipping to that line could drop the first rows of a table that has no header at all.
    for number, line in lines:
        if _separator_of(line, usual):
            raise SetupError(
                f"{name}, line {first}, is not a header with a column of text, but line {number} "
                "seems to be. Delete the lines above the header."
            )


def _rows(
    lines: Iterable[str], separator: str, is_spaced: bool, name: str, first: int
) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's cells after its place, which is the line on which it starts."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    while True:
        where = f"{name}, line {first + reader.line_num}"
        # This limit is the whole process's, so it is put back before other code runs.
        limit = csv.field_size_limit(RECORD_CHARACTERS)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            reason = str(error).replace(f"'{_NO_SEPARATOR}'", "line end")
            if "field limit" in reason:
                reason = f"a cell is past the limit of {RECORD_CHARACTERS:,} characters"
            raise SetupError(
                f"{where}, is not valid CSV: {reason}. A cell that opens with a double quote must "
                "close with one, and each one inside it must be doubled."
            ) from error
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        yield where, cells
