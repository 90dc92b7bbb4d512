"""One model of a trace, as its first step shows it: its layers, their calls and their weights."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from polymp.comparing.pairing.hints import full_name
from polymp.comparing.result import shown
from polymp.comparing.trace import Item, Key, Layer, Trace

_CALL = " of call "


@dataclass(frozen=True)
class Call:
    """One call of a layer in a forward pass."""

    module: str
    suffix: str
    """How the names of its items end: "" for the first call, then " of call 2"."""

    @staticmethod
    def of(item: Item) -> Call:
        _, *suffix = item.name.partition(_CALL)
        return Call(item.module, "".join(suffix))

    def key_like(self, item: Item) -> Key:
        """Return the key of this call's counterpart of an item of another call."""
        return item.kind, self.module, item.name.partition(_CALL)[0] + self.suffix

    def __str__(self) -> str:
        return shown(self.module) + self.suffix.replace(" of", ",")


class Outline:
    """The records of one model, with look-ups. `name` is what reports call its run."""

    def __init__(self, trace: Trace, model: int) -> None:
        self.name, self.has_dropout = trace.name, trace.dropout
        self.records = [record for record in trace.records if record.model == model]
        self.initial = self.records[0]
        self.first = self.records[:2][-1]
        """The first training step."""
        self.stored = [item for item in self.initial.items if item.kind in ("weight", "buffer")]
        self.outputs: dict[Call, Item] = {}
        """Each call's first result, in the order in which the calls finish."""
        for item in self.first.items:
            if item.kind == "output":
                self.outputs.setdefault(Call.of(item), item)
        self.layers = self.initial.layers or self._layers_of_format_1()
        self.calls = Counter(call.module for call in self.outputs)
        self._defined = {module: number for number, module in enumerate(self.layers)}
        self._finished: dict[str, int] = {}
        for number, call in enumerate(self.outputs):
            self._finished.setdefault(call.module, number)
        self._callers = {outer for call in self.outputs for outer in enclosing(call.module)}

    def layer(self, module: str) -> Layer:
        return self.layers.get(module, Layer())

    def is_leaf(self, module: str) -> bool:
        """Whether no other layer ran inside this one."""
        return module not in self._callers

    def place(self, module: str) -> tuple[int, int]:
        """Sort layers by the end of their first call. One that never ran follows its parent."""
        around = (self._finished[m] for m in (module, *enclosing(module)) if m in self._finished)
        return next(around, len(self.outputs)), self._defined.get(module, 0)

    def _layers_of_format_1(self) -> dict[str, Layer]:
        """Format 1 does not describe layers, so any of them may be the framework's own."""
        tensors: dict[str, list[str]] = defaultdict(list)
        for item in self.stored:
            tensors[item.module].append(full_name(item.module, item.name))
        framework = str(self.initial.setting.get("backend"))
        return {
            module: Layer(framework=framework, tensors=tuple(names))
            for module, names in tensors.items()
        }


def enclosing(module: str) -> Iterator[str]:
    """Yield the names of the layers around this one, from the nearest to the model itself."""
    while module:
        module = module.rpartition(".")[0]
        yield module
