"""A model's tensors under their neutral names and shapes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.types import Array, Module, Shape
from polymp.interfaces.weights import LayerLayout
from polymp.native import walking
from polymp.native.splits import whole_shape
from polymp.registry import backend
from polymp.support import listing
from polymp.weights import rules

COUNTER = "num_batches_tracked"
_CARRIED = "carried_counter"


@dataclass(frozen=True)
class StoredForm:
    """How a file or a layer keeps one tensor."""

    name: str
    transposed: bool = False
    flattened: bool = False

    def shape(self, neutral: Shape) -> tuple[int, ...]:
        if self.flattened:
            return (int(np.prod(neutral)),)
        return tuple(neutral)[:: -1 if self.transposed else 1]

    def from_neutral(self, array: Array) -> Array:
        return array.reshape(-1) if self.flattened else array.T if self.transposed else array

    def to_neutral(self, array: Array, shape: Shape) -> Array:
        return array.T if self.transposed else array.reshape(shape)


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    kind: str | None
    """Of its layer; None if no rule covers it."""

    @property
    def key(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def is_counter(self) -> bool:
        return self.key == COUNTER

    def form(self, layout: LayerLayout) -> StoredForm | None:
        """None where the layer has no such tensor."""
        if self.key in layout.absent:
            return None
        name = self.name.removesuffix(self.key) + layout.names.get(self.key, self.key)
        flattened = self.key in layout.flattened and len(self.shape) > 1
        return StoredForm(name, self.key in layout.transposed, flattened)

    def form_in(self, framework: str) -> StoredForm | None:
        return self.form(rules.layout_of(self.kind, framework))


@dataclass(frozen=True)
class ModelEntry(Entry):
    """An entry of a live model."""

    slot: walking.Slot
    own: StoredForm
    framework: str
    """The one whose habits its layer's author followed."""


def describe(model: Module, shapes: Mapping[str, Shape] | None = None) -> list[ModelEntry]:
    """Every persistent tensor; a tied one under each name. `shapes` are those before sharding."""
    found: list[ModelEntry] = []
    recurrent: tuple[str, ...] = ()
    for slot in walking.slots(model):
        prefix = slot.name.removesuffix(slot.key)
        # Paddle lists a recurrent layer's weights a second time, under its cells.
        if not slot.persistent or (prefix.startswith(recurrent) and prefix not in recurrent):
            continue
        found.append(_held(slot, shapes[slot.name] if shapes else slot.tensor.shape))
        if found[-1].kind == "recurrent" and "_l" in slot.key:
            recurrent += (prefix,)
    return found


def by_tensor(held: Iterable[ModelEntry]) -> dict[int, list[ModelEntry]]:
    """Each tensor, by its `id`, under all its names."""
    found: dict[int, list[ModelEntry]] = {}
    for each in held:
        found.setdefault(id(each.slot.tensor), []).append(each)
    return found


def carried_counters(held: Iterable[ModelEntry]) -> dict[str, Module]:
    """The layers that lack PyTorch's batch counter, by the name that it would have."""
    return {
        each.name.removesuffix(each.key) + COUNTER: each.slot.owner
        for each in held
        if each.key == "running_mean" and not hasattr(each.slot.owner, COUNTER)
    }


def carry(layer: Module, count: int) -> None:
    """Remember a counter that the layer has no place for, so that it survives the way back."""
    vars(layer)[_CARRIED] = count


def carried(layer: Module) -> Array:
    return np.array(vars(layer).get(_CARRIED, 0), np.int64)


def unknown_layers(held: Iterable[ModelEntry], framework: str, strict: bool) -> list[str]:
    """Those without a rule, on their way to or from a framework with other habits."""
    unknown = [e for e in held if e.kind is None and not rules.agree(e.framework, framework)]
    # A vector has one layout everywhere, but a matrix may be meant either way round.
    doubtful = [
        each
        for each in unknown
        if each.slot.is_parameter and (len(each.shape) == 2 or _has_stock_owner(each))
    ]
    if strict and doubtful:
        raise SetupError(
            f"No rule says how {framework} lays out {listing.abridged(_with_types(doubtful))}. "
            "Describe each type with polymp.register_rule, or copy them as they are with "
            "strict=False."
        )
    return _with_types(unknown)


def _has_stock_owner(held: ModelEntry) -> bool:
    return rules.is_stock(type(held.slot.owner))


def _with_types(held: Iterable[ModelEntry]) -> list[str]:
    return [f"{each.name} ({type(each.slot.owner).__name__})" for each in held]


def _held(slot: walking.Slot, local_shape: Shape) -> ModelEntry:
    layer, modules = slot.owner, backend().modules
    is_portable = isinstance(layer, modules.portable) and modules.portable is not modules.base
    framework = rules.NEUTRAL if is_portable else backend().name
    kind = rules.kind_of(layer)
    layout = rules.layout_of(kind, framework)
    if is_portable and getattr(layer, "transposed", False):  # a native layer, since split
        layout = rules.layout_of(kind, backend().name)
    key = next((ours for ours, theirs in layout.names.items() if theirs == slot.key), slot.key)
    name, shape = slot.name.removesuffix(slot.key) + key, whole_shape(local_shape, slot.split)
    if key in layout.flattened:
        shape = tuple(getattr(layer, layout.flattened[key], shape))
    elif key in layout.transposed:
        shape = shape[::-1]
    own = Entry(name, shape, kind).form(layout) or StoredForm(slot.name)
    return ModelEntry(
        name, shape, kind if rules.covers(kind, layer, key) else None, slot, own, framework
    )
