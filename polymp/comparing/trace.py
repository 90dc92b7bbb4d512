"""The trace file: JSON Lines, with a header and then a record for each step and evaluation."""

from __future__ import annotations

import functools
import json
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from polymp.comparing.sketch import Sketch
from polymp.comparing.views import shape_in
from polymp.errors import SetupError
from polymp.support import storage

FORMAT, VERSION = "polymp-trace", 3
LINE_BYTES = 64 * 2**20
FILE_BYTES = 2**30

Kind: TypeAlias = Literal[
    "data", "input", "output", "dropout", "output_grad", "input_grad", "weight_grad", "weight",
    "buffer",
]  # fmt: skip
Key: TypeAlias = tuple[Kind, str, str]
"""An item's kind, module and name."""

HELD_OFF = "held off"
"""How the name of a dropout item begins if only its rate was noted, and nothing was dropped."""
UNREAD = ", unread"
"""In format 2, how that name ends if no method of the layer reads the rate."""

Settings: TypeAlias = Mapping[str, float | str]
ALGORITHM, RATE = "optimizer", "learning rate"
"""Two of an optimizer's settings. One that polymp does not know has only the second."""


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
    shape: tuple[int, ...] | None = None
    """None in format 1."""
    views: Mapping[str, Sketch] = field(default_factory=dict)
    """Sketches of the tensor in other arrangements, by the names that `views.py` gives them."""
    rate: float = 0.0
    """The rate of a dropout, whose input the sketch is of."""
    positives: int = 0
    """How many elements of an output are above zero. From format 3 on."""

    @property
    def key(self) -> Key:
        return self.kind, self.module, self.name

    def __add__(self, other: Item) -> Item:
        """Add another rank's or another micro-batch's part of the same tensor."""
        both = {
            view: each + other.views[view]
            for view, each in self.views.items()
            if view in other.views
        }
        positives = self.positives + other.positives
        return replace(self, sketch=self.sketch + other.sketch, views=both, positives=positives)

    def scaled(self, factor: float) -> Item:
        scaled = {view: each.scaled(factor) for view, each in self.views.items()}
        return replace(self, sketch=self.sketch.scaled(factor), views=scaled)

    def seen_as(self, view: str) -> Item | None:
        """Return the tensor in one of its `views`, or as it is for the empty name."""
        if not view:
            return self
        if view not in self.views or self.shape is None:
            return None
        return replace(self, sketch=self.views[view], shape=shape_in(view, self.shape), views={})

    def encoded(self, brief: bool = False) -> list[Any]:
        views = {view: each.encoded(brief) for view, each in self.views.items()}
        optional = {"views": views, "rate": self.rate, "positives": self.positives}
        details = {"shape": self.shape} | {key: each for key, each in optional.items() if each}
        return [*self.key, self.consumers, *self.sketch.encoded(brief), details]

    @staticmethod
    def decoded(fields: list[Any]) -> Item:
        """Invert `encoded`. Format 1 has no details."""
        kind, module, name, consumers, *sketch = fields
        if kind not in get_args(Kind):
            raise ValueError(f"unknown kind {kind!r}")
        details = sketch.pop() if isinstance(sketch[-1], dict) else {}
        shape = tuple(map(int, details["shape"])) if details else None
        views = {view: Sketch.decoded(each) for view, each in details.get("views", {}).items()}
        for view in views:
            shape_in(view, shape or ())  # raises for a view that this shape cannot have
        place, readers = (kind, str(module), str(name)), tuple(map(str, consumers))
        numbers = float(details.get("rate", 0)), int(details.get("positives", 0))
        return Item(*place, Sketch.decoded(sketch), readers, shape, views, *numbers)


@dataclass(frozen=True)
class Layer:
    """What pairing a layer, and explaining a difference in it, need to know about it."""

    type: str = ""
    kind: str = ""
    """Such as "linear" for a layer that a porting rule covers, and otherwise empty."""
    framework: str = ""
    """The backend whose own layer this is, or derives from. Otherwise it is empty."""
    tensors: tuple[str, ...] = ()
    """The full names under which the trace has the layer's own tensors, tied ones included."""
    settings: Settings = field(default_factory=dict)

    @staticmethod
    def decoded(fields: dict[str, Any]) -> Layer:
        names = str(fields["type"]), str(fields["kind"]), str(fields["framework"])
        return Layer(*names, tuple(map(str, fields["tensors"])), _settings(fields["settings"]))


@dataclass(frozen=True)
class Record:
    """One training step or one evaluation of one model. Step 0 has the initial weights.

    `model` numbers the models of a process, `data` is a hash of the batch, and `items` are in the
    order in which they were computed.
    """

    model: int
    step: int
    setting: dict[str, Any] = field(default_factory=dict)
    """The backend, engine, precision and layout; the kind of `masks`; and any other `draws`."""
    loss: float = math.nan
    data: str = ""
    rows: str = ""
    """A hash of the data that ignores the order of its rows."""
    replayed: bool = False
    """Whether outputs and gradients come from an eager replay, and not from the step itself."""
    items: list[Item] = field(default_factory=list)
    layers: dict[str, Layer] = field(default_factory=dict)
    """In step 0, the model's layers in the order of their definition. Format 1 lacks them."""
    weights: list[Item] = field(default_factory=list)
    """The weights after a step that has no `items`. This and the rest are from format 3 on."""
    optimizer: dict[str, Settings] = field(default_factory=dict)
    """The settings by which the step updated each weight, where they are known."""
    evaluation: str = ""
    """For an evaluation, which follows `step`: "loss" if it has one, and otherwise "outputs"."""

    def find(self, key: Key, view: str = "") -> Item | None:
        item = self._by_key.get(key)
        return item and item.seen_as(view)

    @functools.cached_property
    def _by_key(self) -> dict[Key, Item]:
        return {item.key: item for item in (*self.items, *self.weights)}


class TraceWriter:
    def __init__(self, path: Path) -> None:
        self._path = path

    def begin(self, dropout: bool) -> None:
        self._path.write_text(
            json.dumps({"format": FORMAT, "version": VERSION, "dropout": dropout}) + "\n"
        )

    def add(self, record: Record) -> None:
        groups = defaultdict(list)
        for name, settings in record.optimizer.items():
            groups[tuple(settings.items())].append(name)
        line = {
            **vars(record),
            "loss": record.loss if math.isfinite(record.loss) else None,
            "items": [item.encoded() for item in record.items],
            "layers": {name: vars(layer) for name, layer in record.layers.items()},
            "weights": [item.encoded(brief=True) for item in record.weights],
            "optimizer": [(dict(settings), names) for settings, names in groups.items()],
        }
        with self._path.open("a") as file:
            print(json.dumps(line), file=file)


@dataclass(frozen=True)
class Trace:
    """A trace file's steps and evaluations, and whether dropout was on. Reports call it `name`."""

    name: str
    records: list[Record]
    dropout: bool
    evaluations: list[Record] = field(default_factory=list)

    @staticmethod
    def read(path: Path, name: str | None = None) -> Trace:
        header, *lines = _read_lines(path) or [None]
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise SetupError(f"{path} is not a trace of `polymp record`.")
        if header.get("version") not in range(1, VERSION + 1):
            raise SetupError(
                f"{path} has format version {header.get('version')!r}, but this polymp reads up to "
                f"{VERSION}. Upgrade polymp."
            )
        try:
            every = [_record(line) for line in lines]
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            raise SetupError(f"{path} is damaged: {error!r}.") from error
        records = [record for record in every if not record.evaluation]
        if not any(record.step for record in records):
            raise SetupError(f"{path} holds no training step.")
        evaluations = [record for record in every if record.evaluation]
        return Trace(name or str(path), records, bool(header.get("dropout")), evaluations)


def _read_lines(path: Path) -> list[Any]:
    lines: list[Any] = []
    try:
        if path.stat().st_size > FILE_BYTES:
            raise ValueError(f"the file is larger than the limit of {FILE_BYTES // 2**20} MiB")
        with path.open("rb") as file:
            while line := file.readline(LINE_BYTES + 1):
                if len(line) > LINE_BYTES:
                    raise ValueError(f"it is longer than the limit of {LINE_BYTES // 2**20} MiB")
                lines.append(json.loads(line))
    except (OSError, ValueError, RecursionError) as error:
        where = f"line {len(lines) + 1} of " if path.is_file() else ""
        raise SetupError(
            f"Cannot read {where}{path} as a trace: {storage.reason_of(error)}."
        ) from error
    return lines


def _record(line: dict[str, Any]) -> Record:
    items = [Item.decoded(fields) for fields in line["items"]]
    layers = {name: Layer.decoded(fields) for name, fields in line.get("layers", {}).items()}
    loss = math.nan if line["loss"] is None else float(line["loss"])
    numbers = int(line["model"]), int(line["step"])
    hashes = str(line["data"]), str(line["rows"])
    setting, replayed = dict(line["setting"]), bool(line["replayed"])
    weights = [Item.decoded(fields) for fields in line.get("weights", ())]
    groups = [(_settings(settings), names) for settings, names in line.get("optimizer", ())]
    optimizer = {str(name): settings for settings, names in groups for name in names}
    record = Record(*numbers, setting, loss, *hashes, replayed, items, layers, weights, optimizer)
    return replace(record, evaluation=str(line.get("evaluation", "")))


def _settings(fields: dict[str, Any]) -> Settings:
    return {key: each if isinstance(each, str) else float(each) for key, each in fields.items()}
