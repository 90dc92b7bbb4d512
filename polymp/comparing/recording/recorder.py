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
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from polymp.comparing import views
from polymp.comparing.recording.dropout import SharedMasks, without_dropout
from polymp.comparing.recording.layer_calls import ENTERED, Activations, Event, accumulate
from polymp.comparing.recording.layers import describe_layers
from polymp.comparing.sketch import Sketch
from polymp.comparing.trace import Item, Key, Kind, Record, TraceWriter
from polymp.distributed.mesh import Mesh
from polymp.distributed.messages import all_gather_json, failing_together
from polymp.interfaces.types import Array, Module, Shape
from polymp.native.arrays import is_float_dtype, to_numpy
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
        self._items: dict[Key, Item] = {}
        self._row_hashes: list[int] = []
        self._shared_masks = SharedMasks(model, mesh, self.activations)
        self._masks: dict[str, str] = {}

    @property
    def is_detailed(self) -> bool:
        return self.records <= self._destination.detailed_steps

    def dropout_context(self, is_eager: bool = True) -> contextlib.AbstractContextManager[None]:
        """Return a context that turns dropout off, or gives it the masks that all backends share.

        A compiled step cannot be given masks, so it draws its own.
        """
        if not self._destination.dropout:
            return without_dropout(self._model)
        self._masks = {"masks": "shared" if is_eager else "own"}
        return self._shared_masks.patches if is_eager else contextlib.nullcontext()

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
            sketch = Sketch.of(array, salt=self._mesh.dp_rank)
            item = Item("data", "", f"array {number}", sketch, shape=array.shape)
            self._items[item.key] = item

    def add_boxes(
        self,
        entry: ModelEntry,
        boxes: Iterable[tuple[Shape, Array]],
        gradient_factor: float | None = None,
    ) -> None:
        """Sketch this rank's boxes of a weight or a buffer.

        With `gradient_factor`, the boxes are of the weight's gradient, which that factor unscales.
        """
        kind: Kind = "weight" if entry.slot.is_parameter else "buffer"
        key = kind if gradient_factor is None else "weight_grad", *entry.name.rpartition(".")[::2]
        shape = tuple(map(int, entry.shape))
        wanted = views.of_weight(entry.name, shape, entry.kind, not self.records)
        for offset, values in boxes if not entry.is_counter else ():
            sketch = Sketch.of(values, offset, whole=shape)
            others = {view: views.sketch_in(view, shape, offset, values) for view in wanted}
            item = Item(*key, sketch, shape=shape, views=others)
            accumulate(self._items, item.scaled(gradient_factor or 1))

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
        for key, item in activations.items.items():
            self._items[key] = item.scaled(gradient_factor if item.kind.endswith("_grad") else 1)
        local_report = {
            "timeline": list(activations.timeline.items()),
            "items": [item.encoded() for item in self._items.values()],
            "rows": self._row_hashes,
            "passes": activations.passes,
        }
        activations.clear()
        activations.watches_inputs = not self.records
        self._shared_masks.begin_step(step + 1)
        self._items, self._row_hashes = {}, []
        reports = all_gather_json(local_report, mesh.world_group)
        with failing_together(mesh.world_group):
            if mesh.rank == 0:
                rows = [row_hash for report in reports for row_hash in report["rows"]]
                layout = {"dp": mesh.dp_size, "tp": mesh.tp_size, "pp": mesh.pp_size}
                layout |= {"sp": mesh.sequence_parallel, "passes": local_report["passes"]}  # type: ignore[dict-item]
                setting = {"backend": backend().name, **setting, **self._masks, "layout": layout}
                layers = {} if self.records else describe_layers(self._model)
                details = loss, _digest(rows), _digest(sorted(rows)), replayed, _items(reports)
                self._file.add(Record(self._model_number(), step, setting, *details, layers))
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
    items: dict[Key, Item] = {}
    timeline: dict[Event, list[str]] = {}
    for report in reports:  # ranks count through the pipeline stages last
        for event, consumers in report["timeline"]:
            timeline.setdefault(tuple(event), consumers)
        for fields in report["items"]:
            accumulate(items, Item.decoded(fields))
    places = {event: place for place, event in enumerate(timeline)}

    def order(key: Key) -> tuple[int, int, Key]:
        kind, module, _ = key
        place = places.get(key, places.get((ENTERED, module, ""), -1))
        if kind.endswith("_grad"):
            return 2, -place, key
        return {"data": 0, "buffer": 3, "weight": 4}.get(kind, 1), place, key

    return [
        replace(items[key], consumers=tuple(timeline.get(key, ())))
        for key in sorted(items, key=order)
    ]
