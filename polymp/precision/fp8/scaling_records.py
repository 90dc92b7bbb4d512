"""The scaling record of one tensor, and the flat buffers that records are packed into."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.fp8 import E4M3, E5M2, Format
from polymp.interfaces.types import Array, Tensor
from polymp.native.arrays import tensor, to_numpy
from polymp.numerics.fp8_recipe import FP8, inverse_of, scales_from
from polymp.registry import backend

ROLES = {"input": E4M3, "weight": E4M3, "weight_grad": E4M3, "output_grad": E5M2}
STORED_FIELDS = ("scale", "inverse_scale", "history", "count")
_FIELDS = (*STORED_FIELDS, "amax")
UNSEEN = -1.0


class Scaling(Protocol):
    """What an FP8 linear needs for one of its tensors."""

    @property
    def format(self) -> Format: ...

    def scales(self, amax: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and its inverse for a tensor with this amax."""

    def observe(self, amax: Tensor) -> None: ...


class ScalingRecord:
    """The scale and the amax history of one of an FP8 linear's tensors.

    After `ScalingState.register`, each field is a view of the state's flat buffers. Assigning a
    new tensor to one then raises an error.
    """

    scale: Tensor
    inverse_scale: Tensor
    history: Tensor
    """The amax of the last steps, the newest first."""
    count: Tensor
    """How many steps have entered the history."""
    amax: Tensor
    """The largest seen since the last update, or `UNSEEN`."""

    def __init__(self, format: Format, recipe: FP8, device: str) -> None:
        full = backend().tensors.full
        self._buffers: weakref.ref[FlatRecords] | None = None
        self.format, self.recipe = format, recipe
        self.scale, self.inverse_scale = (full([1], 1, "float32", device) for _ in range(2))
        self.history = full([recipe.window], 0, "float32", device)
        self.count = full([1], 0, "int64", device)
        self.amax = full([1], UNSEEN, "float32", device)
        self.uses_history = False
        """Whether the history is full. It is kept on the host, so that a cast need not wait."""

    @property
    def buffers(self) -> FlatRecords | None:
        return self._buffers() if self._buffers else None

    def __setattr__(self, name: str, value: object) -> None:
        if name in (*_FIELDS, "format", "recipe") and self.buffers:
            raise SetupError(
                f"This record's {name} is locked, since it lies in a ScalingState's buffer. "
                "Change it in place, or through load_state_dict."
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a model has records of its own."""
        fields = {name: backend().tensors.clone(getattr(self, name)) for name in _FIELDS}
        return {**vars(self), **fields, "_buffers": None}

    def scales(self, amax: Tensor) -> tuple[Tensor, Tensor]:
        self.move_(backend().tensors.device(amax))
        if self.uses_history:
            return self.scale, self.inverse_scale
        scale = scales_from(amax, self.format, self.recipe, self.scale)
        return scale, inverse_of(scale)

    def observe(self, amax: Tensor) -> None:
        backend().tensors.copy_(self.amax, larger_amax(self.amax, amax))

    def move_(self, device: str) -> None:
        """Follow the model to a device, since the framework moves only parameters and buffers."""
        if backend().tensors.device(self.scale) == device:
            return
        if self.buffers:
            self.buffers.pack(device)
        else:
            vars(self).update({key: tensor(getattr(self, key), device=device) for key in _FIELDS})


def larger_amax(seen: Tensor, new: Tensor) -> Tensor:
    """The larger of two amax values. Once it is not finite, it stays so.

    It uses `<` because on OneFlow `>` is true for a NaN.
    """
    return backend().kernels.where(seen < new, new, seen) + new * 0.0


class FlatRecords:
    """The records of one role, with each field in one tensor that has a row for each record."""

    def __init__(self, role: str, records: Mapping[str, ScalingRecord]) -> None:
        (first_name, first), *_ = records.items()
        for name, record in records.items():
            for setting, ours, theirs in (
                ("format", first.format.name, record.format.name),
                ("window", first.recipe.window, record.recipe.window),
                ("recipe", first.recipe, record.recipe),
            ):
                if ours != theirs:
                    raise SetupError(
                        f"The {role} records of one ScalingState need one {setting}, but "
                        f"{first_name} has {ours} and {name} has {theirs}."
                    )
        self.records, self._format, self._recipe = dict(records), first.format, first.recipe
        self.fields: dict[str, Tensor] = {}

    @property
    def device(self) -> str:
        return backend().tensors.device(self.fields["scale"])

    def pack(self, device: str) -> None:
        for field in _FIELDS:
            rows = np.stack([to_numpy(getattr(each, field)) for each in self.records.values()])
            self.fields[field] = flat = tensor(rows, device=device)
            width = rows.shape[1]
            for row, record in enumerate(self.records.values()):
                vars(record)[field] = backend().tensors.view(flat, row * width, [width])
        for record in self.records.values():
            record._buffers = weakref.ref(self)
        self._note_filled()

    def observe(self, names: Sequence[str], amax: Tensor) -> None:
        """`ScalingRecord.observe` for several records at once, where their rows lie together."""
        tensors, rows = backend().tensors, list(self.records)
        first = rows.index(names[0])
        if rows[first : first + len(names)] == list(names):
            seen = tensors.view(self.fields["amax"], first, [len(names)])
            tensors.copy_(seen, larger_amax(seen, amax))
            return
        for number, name in enumerate(names):
            self.records[name].observe(amax[number : number + 1])

    def update(self, group: Collectives) -> None:
        """Push the ranks' largest amax into each history, and compute the scales.

        A record that saw no tensor, or one that was not finite, stays as it is.
        """
        tensors, kernels, old = backend().tensors, backend().kernels, self.fields
        amax = group.all_reduce(old["amax"], "max")
        counts = amax * 0.0 <= amax
        pushed = kernels.narrow(
            kernels.concat([amax, old["history"]], 1), 1, 0, self._recipe.window
        )
        history = kernels.where(kernels.expand(counts, pushed.shape), pushed, old["history"])
        largest = kernels.reduce("amax", history, [1], True)
        scale = scales_from(largest, self._format, self._recipe, old["scale"])
        scale = kernels.where(counts, scale, old["scale"])
        tensors.copy_(old["history"], history)
        tensors.copy_(old["scale"], scale)
        tensors.copy_(old["inverse_scale"], inverse_of(scale))
        tensors.add_(old["count"], counts)
        self.forget()
        self._updates_to_fill -= 1
        if self._updates_to_fill == 0:
            self._note_filled()

    def forget(self) -> None:
        amax, tensors = self.fields["amax"], backend().tensors
        tensors.copy_(amax, tensors.full(amax.shape, UNSEEN, "float32", self.device))

    def load(self, fields: Mapping[str, Sequence[Array]]) -> None:
        for field, rows in fields.items():
            backend().tensors.copy_(self.fields[field], tensor(np.stack(rows), device=self.device))
        self.forget()
        self._note_filled()

    def strays(self) -> list[str]:
        """Name the records' fields that have stopped being views of the flat buffers."""
        tensors, found = backend().tensors, []
        for field, flat in self.fields.items():
            kept = to_numpy(flat)
            probe = -2 - np.arange(kept.size, dtype=kept.dtype).reshape(kept.shape)
            tensors.copy_(flat, tensor(probe, device=self.device))
            seen = [to_numpy(getattr(record, field)) for record in self.records.values()]
            tensors.copy_(flat, tensor(kept, device=self.device))
            rows = zip(self.records, seen, probe, strict=True)
            found += [f"{name}.{field}" for name, got, row in rows if not np.array_equal(got, row)]
        return found

    def _note_filled(self) -> None:
        """Reading the counts waits for the device, so it is put off until one can be full."""
        window = self._recipe.window if self._recipe.scaling == "delayed" else math.inf
        missing = [window - count for count in to_numpy(self.fields["count"])[:, 0].tolist()]
        for record, updates in zip(self.records.values(), missing, strict=True):
            vars(record)["uses_history"] = updates <= 0
        self._updates_to_fill = min((each for each in missing if each > 0), default=math.inf)
