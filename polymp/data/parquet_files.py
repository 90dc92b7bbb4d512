"""Reading Parquet files."""

from __future__ import annotations

import io
import itertools
import re
from collections.abc import Iterator

from polymp.data.records import DATA_FIELDS, Record, check_columns, folded
from polymp.errors import SetupError, import_extra, printable

_BATCH_ROWS = 64
_BUFFER_BYTES = 2**20
# Images and sounds are large, and Python's types cannot hold every time that Parquet can.
_UNNEEDED_TYPES = re.compile(r"binary|\b(timestamp|time64|date32|duration)\[")


def parquet_records(stream: io.BufferedReader, name: str) -> Iterator[Record]:
    """Yield each row as a dict, a few at a time, and skip the rows that are all null."""
    try:
        arrow, parquet = (import_extra(each, "parquet") for each in ("pyarrow", "pyarrow.parquet"))
    except SetupError as error:
        raise SetupError(f"{name} is a Parquet file. {error}") from error
    if not stream.seekable():
        raise SetupError(f"{name} is Parquet, which cannot be read from a pipe. Give the file.")
    try:
        # Without a buffer, pyarrow reads a column's whole row group at once.
        file = parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        check_columns(file.schema_arrow.names, name)
        columns = [
            column.name
            for column in file.schema_arrow
            if folded(column.name) in DATA_FIELDS or not _UNNEEDED_TYPES.search(str(column.type))
        ]
        batches = file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, row in enumerate(rows, 1):
            if any(value is not None for value in row.values()):
                yield Record(f"{name}, row {number}", row)
    except SetupError:
        raise
    except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise SetupError(
            f"Cannot read {name} as Parquet: {printable(str(error).strip().rstrip('.'))}. "
            "If it is damaged or cut short, copy or download it again."
        ) from error
