"""The trace file: JSON Lines, with a header and then a record for each step."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from polymp.errors import SetupError
from polymp.recording.sketch import Sketch
from polymp.support import storage

FORMAT, VERSION = "polymp-trace", 1
LINE_BYTES = 64 * 2**20
FILE_BYTES = 2**30

Kind: TypeAlias = Literal[
    "data", "output", "output_grad", "input_grad", "weight_grad", "weight", "buffer"
]


@dataclass(frozen=True)
class Item:
    """The sketch of one tensor in a step, and where in the model it belongs."""

    kind: Kind
    module: str
    name: str
    """A weight's own name, or the place of a tensor among a module's calls and results."""
    sketch: Sketch
    consumers: tuple[str, ...] = ()
    """For a gradient, the modules through which it came back."""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.kind, self.module, self.name


@dataclass(frozen=True)
class Record:
    """One training step of one model in a trace. Step 0 has the initial weights.

    `model` numbers the models of a process, `data` is a hash of the batch, and `items` are in the
    order in which they were computed.
    """

    model: int
    step: int
    setting: dict[str, Any] = field(default_factory=dict)
    """The backend, engine, precision and layout."""
    loss: float = math.nan
    data: str = ""
    rows: str = ""
    """A hash of the data that ignores the order of its rows."""
    replayed: bool = False
    """Whether outputs and gradients come from an eager replay, and not from the step itself."""
    items: list[Item] = field(default_factory=list)


class TraceWriter:
    def __init__(self, path: Path) -> None:
        self._path = path

    def begin(self, dropout: bool) -> None:
        self._path.write_text(
            json.dumps({"format": FORMAT, "version": VERSION, "dropout": dropout}) + "\n"
        )

    def add(self, record: Record) -> None:
        items = [[*item.key, item.consumers, *item.sketch.encoded()] for item in record.items]
        loss = record.loss if math.isfinite(record.loss) else None
        with self._path.open("a") as file:
            print(json.dumps({**vars(record), "loss": loss, "items": items}), file=file)


@dataclass(frozen=True)
class Trace:
    """A trace file's records, and whether dropout was on. Reports call it `name`."""

    name: str
    records: list[Record]
    dropout: bool

    @staticmethod
    def read(path: Path, name: str | None = None) -> Trace:
        header, *lines = _read_lines(path) or [None]
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise SetupError(f"{path} is not a trace of `polymp record`.")
        if header.get("version") != VERSION:
            raise SetupError(
                f"{path} has format version {header.get('version')!r}, but this polymp reads up to "
                f"{VERSION}. Upgrade polymp."
            )
        try:
            records = [_record(line) for line in lines]
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise SetupError(f"{path} is damaged: {error!r}.") from error
        if not any(record.step for record in records):
            raise SetupError(f"{path} holds no training step.")
        return Trace(name or str(path), records, bool(header.get("dropout")))


def _read_lines(path: Path) -> list[Any]:
    lines: list[Any] = []
    try:
        if path.stat().st_size > FILE_BYTES:
            raise ValueError(f"the file is larger than the limit of {FILE_BYTES // 2**20} MiB")
        with path.open("rb") as file:
            while line := file.readline(LINE_BYTES):
                lines.append(json.loads(line))
    except (OSError, ValueError, RecursionError) as error:
        where = f"line {len(lines) + 1} of " if path.is_file() else ""
        raise SetupError(
            f"Cannot read {where}{path} as a trace: {storage.reason_of(error)}."
        ) from error
    return lines


def _record(line: dict[str, Any]) -> Record:
    items = [
        Item(kind, str(module), str(name), Sketch.decoded(sketch), tuple(map(str, consumers)))
        for kind, module, name, consumers, *sketch in line["items"]
    ]
    if unknown := {item.kind for item in items} - set(get_args(Kind)):
        raise ValueError(f"unknown kinds {unknown}")
    loss = math.nan if line["loss"] is None else float(line["loss"])
    numbers = int(line["model"]), int(line["step"])
    hashes = str(line["data"]), str(line["rows"])
    return Record(*numbers, dict(line["setting"]), loss, *hashes, bool(line["replayed"]), items)
