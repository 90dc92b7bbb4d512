"""The layers and tensors of a captured model, under the names that they have in its port.

Those are the neutral names and shapes of `polymp.weights`, so weights move between an original and
its port as they do between frameworks.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.types import DTYPES, HALF_DTYPES, Array, Module, Tensor
from polymp.native import walking
from polymp.native.arrays import exact_array, to_numpy
from polymp.porting.capture.example import unused_name
from polymp.porting.program import Alias, TensorInfo, joined
from polymp.registry import backend
from polymp.weights import entries
from polymp.weights.entries import ModelEntry, StoredForm


def children(layer: Module) -> dict[str, Module]:
    """A key may hold dots on Paddle, but not on every backend."""
    found = backend().modules.children(layer).items()
    return {key.replace(".", entries.DOT): child for key, child in found if child is not None}


def named_layers(layer: Module, name: str = "") -> Iterator[tuple[str, Module]]:
    yield name, layer
    for key, child in children(layer).items():
        yield from named_layers(child, joined(name, key))


def layer_names(model: Module) -> dict[Module, str]:
    """Return each layer's first name."""
    return {layer: name for name, layer in reversed(list(named_layers(model)))}


def named_tensors(model: Module) -> dict[str, ModelEntry]:
    """Return an entry for each place where the model, or a port, holds a tensor."""
    names, found = layer_names(model), entries.describe(model)
    found += [
        ModelEntry(slot.key, tuple(slot.tensor.shape), None, slot, StoredForm(slot.key), "")
        for slot in walking.slots(model, parameters=False)
        if not slot.persistent
    ]
    return {joined(names[entry.slot.owner], entry.key): entry for entry in found}


def neutral(entry: ModelEntry, values: Array) -> Array:
    return entry.layer_form.to_neutral(values, entry.shape)


class ModelTensors:
    """Ties are found on the live model, because a trace uses just one name of a tied weight."""

    def __init__(self, model: Module) -> None:
        self._layer_names = layer_names(model)
        self._constants: dict[Module, dict[str, Array]] = {}
        self._places: dict[int, list[tuple[Module, str]]] = {}
        self.entries: dict[int, ModelEntry] = {}
        """By the `id` of each tensor that the model holds."""
        self.listed: dict[str, TensorInfo | Alias] = {}
        self.values: dict[str, Tensor] = {}
        for name, entry in named_tensors(model).items():
            slot, key = entry.slot, id(entry.slot.tensor)
            self._places.setdefault(key, []).append((slot.owner, entry.key))
            if (first := self.entries.setdefault(key, replace(entry, name=name))).name != name:
                if first.layer_form.transposed != entry.layer_form.transposed:
                    raise SetupError(
                        f"{name} is tied to {first.name}, but only one of their layers keeps its "
                        "weight transposed. Multiply by the other's weight in forward instead."
                    )
                self.listed[name] = Alias(first.name)
            elif slot.is_parameter:
                is_trained = backend().autograd.requires_grad(slot.tensor)
                self._add(name, slot.tensor, entry.shape, "parameter" if is_trained else "frozen")
            else:
                self._add(
                    name, slot.tensor, entry.shape, "buffer" if slot.persistent else "constant"
                )

    def array(self, name: str) -> Array:
        """Return a tensor's values, in the model's own memory where a backend can share that."""
        tensor, tensors = self.values[name], backend().tensors
        entry = self.entries.get(id(tensor))
        is_weight = entry and entry.slot.is_parameter and tensors.dtype(tensor) == "float32"
        can_share = is_weight and tensors.is_contiguous(tensor)
        memory = tensors.host_view(tensor) if can_share and 0 not in tensor.shape else None
        values = exact_array(tensor) if memory is None else memory.reshape(tensor.shape)
        return neutral(entry, values) if entry else values

    def path_from(self, layer: Module, name: str, tensor: Tensor) -> str | None:
        """Return the path by which a layer reads a tensor, or None if it must be passed it."""
        if id(tensor) not in self._places:
            return self._constant(layer, name, tensor)
        paths = (
            joined(path, key)
            for path, inner in named_layers(layer)
            for owner, key in self._places[id(tensor)]
            if owner is inner
        )
        return next(paths, None)

    def _constant(self, layer: Module, name: str, tensor: Tensor) -> str:
        """A plain attribute or a literal becomes a buffer of each layer that reads it."""
        held, values = self._constants.setdefault(layer, {}), to_numpy(tensor)
        for key, each in held.items():
            if each.dtype == values.dtype and np.array_equal(each, values):
                return key
        key = name.rpartition(".")[2]
        if key in held or not backend().tensors.is_tensor(vars(layer).get(key)):
            key = unused_name("constant", {*held, *dir(layer)})
        held[key] = values
        self._add(joined(self._layer_names[layer], key), tensor, values.shape, "constant")
        return key

    def _add(self, name: str, tensor: Tensor, shape: tuple[int, ...], role: Any) -> None:
        tensors = backend().tensors
        dtype = tensors.dtype(tensor)
        if dtype in HALF_DTYPES and role in ("parameter", "frozen"):
            raise SetupError(
                f"{name} is {dtype}, but a port keeps float32 weights. Call model.float() first, "
                "and choose the precision in Trainer or PrecisionWrapper."
            )
        if dtype not in DTYPES or tensors.device(tensor) == "meta" or not tensors.is_dense(tensor):
            raise SetupError(
                f"{name} is a tensor of {dtype} on {tensors.device(tensor)}, but a port holds only "
                "dense tensors of real values. Replace it with one."
            )
        self.listed[name], self.values[name] = TensorInfo(role, dtype, shape), tensor
