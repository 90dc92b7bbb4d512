"""A program's layers as a tree, and how code inside one of them reaches the others."""

from __future__ import annotations

from collections import defaultdict

from polymp.porting.checking import first_name
from polymp.porting.program import Layer, LayerClass, Program, joined
from polymp.porting.source.spelling import assignment, attribute, literal


class Tree:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.children: dict[str, list[str]] = defaultdict(list)
        """The keys of each layer's own layers."""
        self.tensors: dict[str, list[str]] = defaultdict(list)
        """The keys of each layer's own tensors."""
        self.keywords: dict[str, tuple[str, ...]] = {}
        """For a layer whose `forward` serves other layers too, each argument's "name=", or ""."""
        for table, names in (self.children, program.layers), (self.tensors, program.tensors):
            for parent, _, key in (name.rpartition(".") for name in names if name):
                table[parent].append(key)

    def class_of(self, name: str) -> LayerClass | None:
        """Return the class of a layer, or None for a stock one."""
        layer = self.program.layers[first_name(self.program, name)]
        assert isinstance(layer, Layer)
        return None if isinstance(layer.kind, str) else self.program.classes[layer.kind]

    def length(self, name: str) -> int | None:
        """Return the length of a list whose keys are its indices, and None for any other layer."""
        kind, keys = self.class_of(name), self.children[first_name(self.program, name)]
        is_list = kind and kind.container == "list" and keys == [*map(str, range(len(keys)))]
        return len(keys) if is_list else None

    def loop_length(self, name: str) -> int | None:
        """Return the `length` of a list whose layers all take their arguments by position."""
        by_name = (self.keywords.get(joined(name, key), ()) for key in self.children[name])
        return None if any(map(any, by_name)) else self.length(name)

    def reference(self, layer: str, path: str) -> str:
        """Spell the layer or tensor at `path`, for a method of `layer`."""
        if not path:
            return "self"
        parent, _, key = path.rpartition(".")
        owner, index = self.reference(layer, parent), self._index(layer, parent, key)
        return attribute(owner, key) if index is None else f"{owner}[{index}]"

    def replacement(self, path: str, value: str) -> str:
        """Spell the statement by which the model's constructor puts `value` at `path`."""
        parent, _, key = path.rpartition(".")
        owner, index = self.reference("", parent), self._index("", parent, key)
        return assignment(owner, key, value) if index is None else f"{owner}[{index}] = {value}"

    def _index(self, layer: str, parent: str, key: str) -> str | None:
        holder = first_name(self.program, joined(layer, parent) if parent else layer)
        kind = self.class_of(holder)
        if kind is None or joined(holder, key) not in self.program.layers:
            return None
        if kind.container == "dict":
            return literal(key)
        return None if self.length(holder) is None else key
