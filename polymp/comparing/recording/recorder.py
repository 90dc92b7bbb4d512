"""Turning what each rank saw in a step or an evaluation into one record of a trace."""

from __future__ import annotations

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
from polymp.comparing.recording import dropout
from polymp.comparing.recording.layer_calls import ENTERED, Activations, Event, accumulate
from polymp.comparing.recording.layers import describe_layers
from polymp.comparing.sketch import Sketch
from polymp.comparing.trace import Item, Key, Kind, Record, Settings, TraceWriter
from polymp.distributed.mesh import Mesh
from polymp.distributed.messages import all_gather_json, failing_together
from polymp.interfaces.types import Array, Module, Shape
from polymp.native.arrays import is_float_dtype, to_numpy
from polymp.native.patching import Patches
from polymp.numerics.keyed_dropout import KeyedDropout
from polymp.registry import backend
from polymp.weights.entries import ModelEntry

DETAILED_STEPS = 10
PATH, STEPS, DROPOUT = "POLYMP_TRACE", "POLYMP_TRACE_STEPS", "POLYMP_TRACE_DROPOUT"


@dataclass
class Destination:
    """A trace file, to which every model of a process adds its steps."""

    path: Path
    detailed_steps: int = DETAILED_STEPS
    dropout: bool = True
    models: Iterator[int] = field(default_factory=itertools.count)


@functools.cache
def requested() -> Destination | None:
    """Return the destination that `polymp record` set in the environment, if it set one."""
    if not (path := os.environ.get(PATH)):
        return None
    steps = int(os.environ.get(STEPS, DETAILED_STEPS))
    return Destination(Path(path), steps, os.environ.get(DROPOUT) != "0")


class Recorder:
    """Writes one model's records to the trace.

    After the destination's detailed steps, a record keeps the loss, the data's hash, the weights
    and the optimizer's settings. The first evaluation after a step is detailed, equally often.
    """

    def __init__(
        self, model: Module, mesh: Mesh, destination: Destination, keyed: KeyedDropout
    ) -> None:
        self.step, self.evaluation = Sketches(model, mesh), Sketches(model, mesh, evaluates=True)
        self.evaluation.activations.watches_inputs = True
        self._model, self._mesh, self._destination = model, mesh, destination
        self._file, self._number = TraceWriter(destination.path), -1
        self.records = 0
        self._evaluated_after: set[int] = set()
        self._unwritten: list[Record] = []
        self.has_dropout, self.keyed = destination.dropout, keyed
        keyed.listener = self._note_dropout
        if self.has_dropout and not keyed.is_strict:
            keyed.seed = 0  # a script and its port need not have one seed
        hold_off = functools.partial(dropout.hold_off_own_draws, self._note_dropout)
        features = [hold_off] * (not keyed.is_strict) if self.has_dropout else [dropout.turn_off]
        self.dropout_patches = Patches(model, *features)

    @property
    def is_detailed(self) -> bool:
        return self.records <= self._destination.detailed_steps

    def is_detailed_evaluation(self, step: int) -> bool:
        earlier = self._evaluated_after
        return step not in earlier and len(earlier) < self._destination.detailed_steps

    def write(
        self,
        step: int,
        setting: dict[str, Any],
        loss: float = math.nan,
        gradient_factor: float = 1,
        replayed: bool = False,
        optimizer: dict[str, Settings] | None = None,
    ) -> None:
        """Gather the ranks' sketches into a record, which rank 0 writes. Every rank calls it."""
        setting = {**setting, **self._other_draws()}
        record = self.step.gather(step, self._setting(setting), loss, gradient_factor)
        self.step.activations.watches_inputs = not self.records
        record = replace(record, replayed=replayed, optimizer=optimizer or {})
        if not self.is_detailed:
            weights = [item for item in record.items if item.kind == "weight"]
            record = replace(record, items=[], weights=weights)
        with failing_together(self._mesh.world_group):
            if self._mesh.rank == 0 and not self.records:
                self._number = next(self._destination.models)
                if self._number == 0:
                    self._file.begin(self.has_dropout)
                record = replace(record, layers=describe_layers(self._model))
            self.records += 1
            self._add(record)

    def write_evaluation(
        self, step: int, setting: dict[str, Any], loss: float | None = None, alone: bool = False
    ) -> None:
        """Like `write`. If `alone`, the record has rank 0's part, and no other rank need call."""
        loss_or_none = math.nan if loss is None else loss
        record = self.evaluation.gather(step, self._setting(setting), loss_or_none, alone=alone)
        self._evaluated_after.add(step)
        self._add(replace(record, evaluation="outputs" if loss is None else "loss"))

    def _add(self, record: Record) -> None:
        """A model gets its number with its first step, so earlier evaluations wait for that."""
        self._unwritten += [record] * (self._mesh.rank == 0)
        while self.records and self._unwritten:
            self._file.add(replace(self._unwritten.pop(0), model=self._number))

    def _setting(self, given: dict[str, Any]) -> dict[str, Any]:
        masks = {"masks": "keyed"} if self.has_dropout else {}
        return {"backend": backend().name, **given, **masks}

    def _other_draws(self) -> dict[str, bool]:
        count, self.keyed.other_draws = self.keyed.other_draws, 0
        return {"draws": True} if count else {}

    def _note_dropout(self, name: str, rate: float, given: Any) -> None:
        for each in self.step, self.evaluation:
            each.activations.note_dropout(name, rate, given)


class Sketches:
    """What this rank has seen of the step, or of the evaluation, that is under way."""

    def __init__(self, model: Module, mesh: Mesh, evaluates: bool = False) -> None:
        self.activations, self._mesh = Activations(model, evaluates), mesh
        self._items: dict[Key, Item] = {}
        self._row_hashes: list[int] = []

    def add_data(self, arrays: Sequence[Any], is_detailed: bool = False) -> None:
        """Hash the rows of this rank's batch, and sketch its arrays if `is_detailed`."""
        if self._mesh.tp_rank or self._mesh.pp_rank:
            return
        plain = [np.atleast_1d(_canonical(to_numpy(array))) for array in arrays]
        if len({len(array) for array in plain}) > 1:
            plain = [array[None] for array in plain]
        rows = zip(*plain, strict=True)
        self._row_hashes = [zlib.crc32(b"".join(part.tobytes() for part in row)) for row in rows]
        for number, array in enumerate(plain if is_detailed else ()):
            sketch = Sketch.of(array, salt=self._mesh.dp_rank)
            item = Item("data", "", f"array {number}", sketch, shape=array.shape)
            self._items[item.key] = item

    def add_boxes(
        self,
        entry: ModelEntry,
        boxes: Iterable[tuple[Shape, Array]],
        gradient_factor: float | None = None,
        is_initial: bool = False,
    ) -> None:
        """Sketch this rank's boxes of a weight or a buffer.

        With `gradient_factor`, the boxes are of the weight's gradient, which that factor unscales.
        """
        kind: Kind = "weight" if entry.slot.is_parameter else "buffer"
        key = kind if gradient_factor is None else "weight_grad", *entry.name.rpartition(".")[::2]
        shape = tuple(map(int, entry.shape))
        wanted = views.of_weight(entry.name, shape, entry.kind, is_initial)
        for offset, values in boxes if not entry.is_counter else ():
            sketch = Sketch.of(values, offset, whole=shape)
            others = {view: views.sketch_in(view, shape, offset, values) for view in wanted}
            item = Item(*key, sketch, shape=shape, views=others)
            accumulate(self._items, item.scaled(gradient_factor or 1))

    def gather(
        self,
        step: int,
        setting: dict[str, Any],
        loss: float,
        gradient_factor: float = 1,
        alone: bool = False,
    ) -> Record:
        """Add up all ranks' sketches, or if `alone` take this rank's, and start afresh."""
        mesh, activations = self._mesh, self.activations
        for key, item in activations.items.items():
            self._items[key] = item.scaled(gradient_factor if item.kind.endswith("_grad") else 1)
        own = {
            "timeline": list(activations.timeline.items()),
            "items": [item.encoded() for item in self._items.values()],
            "rows": self._row_hashes,
        }
        layout = {"dp": mesh.dp_size, "tp": mesh.tp_size, "pp": mesh.pp_size}
        layout |= {"sp": mesh.sequence_parallel, "passes": activations.passes}
        activations.clear()
        self._items, self._row_hashes = {}, []
        reports: list[Any] = [own] if alone else all_gather_json(own, mesh.world_group)
        rows = [row_hash for report in reports for row_hash in report["rows"]]
        hashes = _digest(rows), _digest(sorted(rows))
        return Record(0, step, {**setting, "layout": layout}, loss, *hashes, items=_items(reports))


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
