"""Turning what each rank saw in a step into one record of a trace."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from polymp.distributed.mesh import Mesh
from polymp.distributed.messages import all_gather_json, failing_together
from polymp.interfaces.types import Array, Module, Shape
from polymp.native.arrays import is_float_dtype, to_numpy
from polymp.recording.activations import ENTERED, Activations, Key
from polymp.recording.dropout import without_dropout
from polymp.recording.sketch import Sketch
from polymp.recording.trace import Item, Record, TraceWriter
from polymp.registry import backend
from polymp.weights.entries import ModelEntry

DETAILED_STEPS = 10
PATH, STEPS, DROPOUT = "POLYMP_TRACE", "POLYMP_TRACE_STEPS", "POLYMP_TRACE_DROPOUT"


@dataclass
class Destination:
    """A trace file, to which every model of a process adds its steps."""

    path: Path
    detailed_steps: int = DETAILED_STEPS
    dropout: bool = False
    models: Iterator[int] = field(default_factory=itertools.count)


@functools.cache
def requested() -> Destination | None:
    """Return the destination that `polymp record` set in the environment, if it set one."""
    if not (path := os.environ.get(PATH)):
        return None
    steps = int(os.environ.get(STEPS, DETAILED_STEPS))
    return Destination(Path(path), steps, bool(os.environ.get(DROPOUT)))


class Recorder:
    """Collects the sketches of one model's step, and writes them to the trace as one record.

    After the destination's detailed steps, a record keeps only the loss and the data's hash.
    """

    def __init__(self, model: Module, mesh: Mesh, destination: Destination) -> None:
        self.activations = Activations(model)
        self._model, self._mesh, self._destination = model, mesh, destination
        self._file, self._number = TraceWriter(destination.path), -1
        self.records = 0
        self._sketches: dict[Key, Sketch] = {}
        self._row_hashes: list[int] = []

    @property
    def is_detailed(self) -> bool:
        return self.records <= self._destination.detailed_steps

    def dropout_context(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that turns dropout off, unless the trace is to keep it."""
        return (
            contextlib.nullcontext() if self._destination.dropout else without_dropout(self._model)
        )

    def add_data(self, arrays: Sequence[Any]) -> None:
        """Hash the rows of this rank's batch, and sketch its arrays in a detailed step."""
        if self._mesh.tp_rank or self._mesh.pp_rank:
            return
        plain = [np.atleast_1d(_canonical(to_numpy(array))) for array in arrays]
        if len({len(array) for array in plain}) > 1:
            plain = [array[None] for array in plain]
        rows = zip(*plain, strict=True)
        self._row_hashes = [zlib.crc32(b"".join(part.tobytes() for part in row)) for row in rows]
        for number, array in enumerate(plain if self.is_detailed else ()):
            self._sketches["data", "", f"array {number}"] = Sketch.of(
                array, salt=self._mesh.dp_rank
            )

    def add_boxes(
        self,
        entry: ModelEntry,
        boxes: Iterable[tuple[Shape, Array]],
        gradient_factor: float | None = None,
    ) -> None:
        """Sketch this rank's boxes of a weight or a buffer.

        With `gradient_factor`, the boxes are of the weight's gradient, which that factor unscales.
        """
        kind = "weight" if entry.slot.is_parameter else "buffer"
        key = kind if gradient_factor is None else "weight_grad", *entry.name.rpartition(".")[::2]
        for offset, values in boxes if not entry.is_counter else ():
            sketch = Sketch.of(values, offset).scaled(gradient_factor or 1)
            self._sketches[key] = self._sketches[key] + sketch if key in self._sketches else sketch

    def write(
        self,
        step: int,
        setting: dict[str, Any],
        loss: float = math.nan,
        gradient_factor: float = 1,
        replayed: bool = False,
    ) -> None:
        """Gather the ranks' sketches into a record, which rank 0 writes. Every rank calls it."""
        mesh, activations = self._mesh, self.activations
        for key, sketch in activations.sketches.items():
            self._sketches[key] = sketch if key[0] == "output" else sketch.scaled(gradient_factor)
        local_report = {
            "timeline": list(activations.timeline.items()),
            "sketches": [[key, sketch.encoded()] for key, sketch in self._sketches.items()],
            "rows": self._row_hashes,
            "passes": activations.passes,
        }
        activations.clear()
        self._sketches, self._row_hashes = {}, []
        reports = all_gather_json(local_report, mesh.world_group)
        with failing_together(mesh.world_group):
            if mesh.rank == 0:
                rows = [row_hash for report in reports for row_hash in report["rows"]]
                layout = {"dp": mesh.dp_size, "tp": mesh.tp_size, "pp": mesh.pp_size}
                layout |= {"sp": mesh.sequence_parallel, "passes": local_report["passes"]}  # type: ignore[dict-item]
                setting = {"backend": backend().name, **setting, "layout": layout}
                details = loss, _digest(rows), _digest(sorted(rows)), replayed, _items(reports)
                self._file.add(Record(self._model_number(), step, setting, *details))
        self.records += 1

    def _model_number(self) -> int:
        """Number this model at its first record. The first model also starts the file."""
        if self._number < 0:
            self._number = next(self._destination.models)
            if self._number == 0:
                self._file.begin(self._destination.dropout)
        return self._number


def _canonical(array: Array) -> Array:
    """Cast to one float or one integer dtype, so that equal data hashes alike in any run."""
    return array.astype("<f4" if is_float_dtype(array.dtype.name) else "<i8")


def _digest(rows: list[int]) -> str:
    return hashlib.sha256(np.array(rows, "<u4").tobytes()).hexdigest()[:16]


def _items(reports: list[dict[str, Any]]) -> list[Item]:
    """Add up the ranks' sketches, and sort them into the order of computation.

    That is data, outputs, gradients in the order of the backward pass, and then the new weights.
    """
    sketches: dict[Key, Sketch] = {}
    timeline: dict[Key, list[str]] = {}
    for report in reports:  # ranks count through the pipeline stages last
        for key, consumers in report["timeline"]:
            timeline.setdefault(tuple(key), consumers)
        for key, fields in report["sketches"]:
            key, sketch = tuple(key), Sketch.decoded(fields)
            sketches[key] = sketches[key] + sketch if key in sketches else sketch
    places = {key: place for place, key in enumerate(timeline)}

    def order(key: Key) -> tuple[int, int, Key]:
        kind, module, _ = key
        place = places.get(key, places.get((ENTERED, module, ""), -1))
        if kind.endswith("_grad"):
            return 2, -place, key
        return {"data": 0, "output": 1, "buffer": 3, "weight": 4}[kind], place, key

    return [
        Item(*key, sketches[key], tuple(timeline.get(key, ())))  # type: ignore[arg-type]
        for key in sorted(sketches, key=order)
    ]
