"""Describing a model's tensors by their neutral names and shapes.

The neutral name and shape of a tensor are those that PyTorch's version of its layer would give it,
before any split over ranks. Checkpoints, traces and conversions all go by them.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from polymp import nn
from polymp.errors import SetupError
from polymp.interfaces.types import Array, Module, Shape
from polymp.interfaces.weights import LayerLayout
from polymp.native import roles, walking
from polymp.native.splits import whole_shape
from polymp.registry import backend
from polymp.support import listing
from polymp.weights import recurrent, rules

COUNTER = "num_batches_tracked"
COMPILED = "_orig_mod"
DOT = "__dot__"
"""Stands in a port for a dot inside a layer's own name, which only Paddle allows."""
_CARRIED = "carried_counter"
_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


@dataclass(frozen=True)
class StoredForm:
    """The name and layout that a file or a layer gives a tensor, relative to the neutral one."""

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
    """A tensor's neutral name and shape, with the kind of layer that it belongs to."""

    name: str
    shape: tuple[int, ...]
    kind: str | None
    """The kind of layer, such as "linear", or None if no rule covers the tensor."""

    @property
    def key(self) -> str:
        """The tensor's name within its layer, such as "weight"."""
        return self.name.rpartition(".")[2]

    @property
    def is_counter(self) -> bool:
        return self.key == COUNTER

    def form(self, layout: LayerLayout) -> StoredForm | None:
        """Return how a layer with this layout stores the tensor, or None if it lacks it."""
        if self.key in layout.absent:
            return None
        name = self.name.removesuffix(self.key) + layout.names.get(self.key, self.key)
        flattened = self.key in layout.flattened and len(self.shape) > 1
        return StoredForm(name, self.key in layout.transposed, flattened)

    def form_in(self, framework: str) -> StoredForm | None:
        """Return how that framework's own layer stores the tensor, or None if it lacks it."""
        return self.form(rules.layout_of(self.kind, framework))


@dataclass(frozen=True)
class ModelEntry(Entry):
    """The entry of a tensor in a live model, with the slot that holds it."""

    slot: walking.Slot
    layer_form: StoredForm
    """How the live layer stores the tensor."""
    framework: str
    """The framework whose conventions the layer follows: PyTorch for a `polymp.nn` layer."""


def describe(model: Module, shapes: Mapping[str, Shape] | None = None) -> list[ModelEntry]:
    """List an entry for each persistent tensor of the model, and for each name of a tied one.

    If a Trainer has sharded the model, `shapes` gives the slots' shapes from before it did.
    """
    layers = dict(walking.walk(model))
    found = [
        _entry_of(slot, shapes[slot.name] if shapes else slot.tensor.shape, _kind_of(slot, layers))
        for slot in walking.slots(model)
        if slot.persistent
    ]
    return _with_flat_recurrent_names(found)


def without_wrappers(name: str) -> str:
    """Drop what `torch.compile` and `add_lora` put into the names inside a layer that they wrap."""
    return ".".join(part for part in name.split(".") if part not in (COMPILED, "_adapted"))


def by_tensor(entries: Iterable[ModelEntry]) -> dict[int, list[ModelEntry]]:
    """Group entries by the `id` of their tensor, which brings a tied weight's names together."""
    found: dict[int, list[ModelEntry]] = {}
    for entry in entries:
        found.setdefault(id(entry.slot.tensor), []).append(entry)
    return found


def carried_counters(entries: Iterable[ModelEntry]) -> dict[str, Module]:
    """Return the batch norms that lack PyTorch's batch counter, by the counter's neutral name."""
    return {
        entry.name.removesuffix(entry.key) + COUNTER: entry.slot.owner
        for entry in entries
        if entry.key == "running_mean" and not hasattr(entry.slot.owner, COUNTER)
    }


def carry(layer: Module, count: int) -> None:
    """Keep a loaded batch counter on a layer that has none, so that a later save can write it."""
    vars(layer)[_CARRIED] = count


def carried(layer: Module) -> Array:
    """Return the batch counter that `carry` kept, or 0."""
    return np.array(vars(layer).get(_CARRIED, 0), np.int64)


def unknown_layers(entries: Iterable[ModelEntry], framework: str, strict: bool) -> list[str]:
    """List the tensors that no rule covers, in layers whose conventions are not `framework`'s.

    With `strict`, refuse those of them that a plain copy could get wrong.
    """
    unknown = [e for e in entries if e.kind is None and not rules.agree(e.framework, framework)]
    # A vector has one layout everywhere, but a matrix may be meant either way round.
    doubtful = [
        entry
        for entry in unknown
        if entry.slot.is_parameter and (len(entry.shape) == 2 or _has_stock_owner(entry))
    ]
    if strict and (extra := [e.name for e in doubtful if e.key in ("bias_k", "bias_v")]):
        raise SetupError(
            f"{framework}'s attention has no counterpart to {listing.abridged(extra)}. Build the "
            "layer without add_bias_kv, or port the other tensors with strict=False."
        )
    if strict and doubtful:
        raise SetupError(
            f"No rule says how {framework} lays out {listing.abridged(_with_types(doubtful))}. "
            "Describe each type with polymp.register_rule, or copy them as they are with "
            "strict=False."
        )
    return _with_types(unknown)


def _has_stock_owner(entry: ModelEntry) -> bool:
    return roles.is_stock(type(entry.slot.owner))


def _with_types(entries: Iterable[ModelEntry]) -> list[str]:
    return [f"{entry.name} ({type(entry.slot.owner).__name__})" for entry in entries]


def _with_flat_recurrent_names(found: list[ModelEntry]) -> list[ModelEntry]:
    """Keep one entry for each weight that a recurrent layer has both on itself and in a cell."""
    names = {entry.name for entry in found if entry.kind == "recurrent"}
    cells = {}
    for entry in found:
        if (flat := recurrent.flat_name(entry.name)) and f"{flat.layer}weight_ih_l0" in names:
            cells[flat.layer, id(entry.slot.tensor)] = entry, flat
    result: dict[str, ModelEntry] = {}
    for entry in found:
        in_cell = recurrent.flat_name(entry.name)
        layer = in_cell.layer if in_cell else entry.name.removesuffix(entry.key)
        if known := cells.get((layer, id(entry.slot.tensor))):
            cell, flat = known
            form = StoredForm(flat.name, flat.transposed)
            shape = form.shape(cell.shape)
            entry = replace(entry, name=flat.name, shape=shape, kind="recurrent", layer_form=form)
        result.setdefault(entry.name, entry)
    return list(result.values())


def _kind_of(slot: walking.Slot, layers: Mapping[str, Module]) -> str | None:
    """Return the kind of the slot's layer. A projection is part of the attention that has it."""
    kind = rules.kind_of(slot.owner)
    parent, _, child = slot.name.rpartition(".")[0].rpartition(".")
    if kind == "linear" and child in _PROJECTIONS and rules.kind_of(layers[parent]) == "attention":
        return "attention"
    return kind


def _entry_of(slot: walking.Slot, local_shape: Shape, kind: str | None) -> ModelEntry:
    layer, modules = slot.owner, backend().modules
    is_portable = isinstance(layer, modules.portable) and modules.portable is not modules.base
    framework = rules.NEUTRAL if is_portable else backend().name
    layout = rules.layout_of(kind, framework)
    if isinstance(layer, (nn.ColumnParallelLinear, nn.RowParallelLinear)) and layer.transposed:
        # `parallelize` made this layer from a native one, whose weight layout it keeps.
        layout = rules.layout_of(kind, backend().name)
    key = next(
        (neutral for neutral, native in layout.names.items() if native == slot.key), slot.key
    )
    name = without_wrappers(slot.name.removesuffix(slot.key) + key).replace(DOT, ".")
    shape = whole_shape(local_shape, slot.split)
    if key in layout.flattened:
        shape = tuple(getattr(layer, layout.flattened[key], shape))
    elif key in layout.transposed:
        shape = shape[::-1]
    layer_form = Entry(name, shape, kind).form(layout) or StoredForm(slot.name)
    return ModelEntry(
        name, shape, kind if rules.covers(kind, layer, key) else None, slot, layer_form, framework
    )
