"""Loading weights of any framework into a model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from polymp import registry
from polymp.errors import SetupError
from polymp.interfaces.types import Array, Module
from polymp.native import walking
from polymp.native.arrays import exact_array, is_float_dtype, tensor
from polymp.native.splits import own_shard
from polymp.porting import names
from polymp.porting.files import Stored, WeightFile, open_weights, weights_in
from polymp.porting.names import Renames
from polymp.porting.report import WeightReport
from polymp.registry import backend
from polymp.support import listing
from polymp.weights import entries
from polymp.weights.entries import ModelEntry, StoredForm


def load_weights(
    model: Module,
    weights: str | os.PathLike[str] | Mapping[str, Any],
    source: str | None = None,
    *,
    rename: Renames | None = None,
    strict: bool = True,
) -> WeightReport:
    """Fill a native or polymp model, converting by layer type. After an error it is unchanged.

        print(polymp.load_weights(paddle_model, "resnet18.safetensors", source="torch"))

    Args:
        weights: A safetensors, .pt, .bin or .pdparams file, a model's folder, a folder of
            `oneflow.save`, a polymp checkpoint, or a state dict. No code in a file is run.
        source: The framework whose own layers the weights come from. By default the one that
            the file's format implies; for a state dict or foreign safetensors, "torch".
            `polymp.nn` layers have PyTorch's layout on every backend.
        rename: Regular expressions and replacements for the file's names, applied in order, or
            a function. None drops a tensor. A leading "module." goes by itself.
        strict: Refuse missing and unexpected tensors, and matrices of unknown layer types.
    """
    walking.check_module(model)
    if isinstance(weights, Mapping):
        file = WeightFile("The state dict", dict(weights_in(_as_arrays(weights), "The state dict")))
    else:
        file = open_weights(Path(weights).expanduser())
    if source is not None:
        file.framework = registry.find(source, "source").name
    return load_file(model, file, rename, strict)


@dataclass(frozen=True)
class _Match:
    held: ModelEntry
    form: StoredForm
    stored: Stored

    def neutral(self) -> Array:
        return self.form.to_neutral(self.stored[...], self.held.shape)

    def own_part(self) -> Array:
        own, split = self.held.own, self.held.slot.split
        if (own.transposed, own.flattened) == (self.form.transposed, self.form.flattened):
            return own_shard(self.stored, split)
        return own_shard(own.from_neutral(self.neutral()), split)


def load_file(
    model: Module, file: WeightFile, rename: Renames | None = None, strict: bool = True
) -> WeightReport:
    walking.check_whole(model, "Load weights before making the Trainer, or use trainer.load.")
    held, tensors = entries.describe(model), backend().tensors
    report = WeightReport(without_rule=entries.unknown_layers(held, file.framework, strict))
    prefix = names.wrapper_prefix([each.name for each in held])
    found = names.renamed(file.tensors, rename, names.wrapper_prefix(file.tensors))
    unused = {prefix + name: old for name, old in found.items()}
    matches: dict[int, _Match] = {}
    problems: dict[str, list[str]] = {
        "misshapen": [],
        "of the wrong type": [],
        "tied, but unequal": [],
    }
    for each in held:
        form = each.form_in(file.framework)
        if form is None or form.name not in unused:
            continue
        old = unused.pop(form.name)
        match = _Match(each, form, file.tensors[old])
        dtypes = match.stored.dtype.name, tensors.dtype(each.slot.tensor)
        first = matches.setdefault(id(each.slot.tensor), match)
        if (shape := tuple(match.stored.shape)) != form.shape(each.shape):
            problems["misshapen"].append(f"{old} is {shape}, not {form.shape(each.shape)}")
        elif is_float_dtype(dtypes[0]) != is_float_dtype(dtypes[1]):
            problems["of the wrong type"].append(f"{old} is {dtypes[0]}, not {dtypes[1]}")
        elif first is not match and not problems["misshapen"] and _differ(first, match):
            problems["tied, but unequal"].append(f"{first.form.name} and {old}")
        report.note(old, each.slot.name, form.transposed != each.own.transposed, dtypes)
    for each in held:
        if each.slot.name not in report.copied:
            _absent(each, matches, report).append(each.slot.name)
    counters = {
        name: (layer, file.tensors[unused.pop(name)])
        for name, layer in entries.carried_counters(held).items()
        if name in unused
    }
    report.counters += counters
    report.unexpected = sorted(unused[name] for name in _unexpected(unused, model, held))
    if strict:
        problems = {"missing": report.missing, "unexpected": report.unexpected, **problems}
    if listed := listing.listed_problems(problems):
        raise SetupError(
            f"{file.origin}, read as {file.framework}'s, does not fit the model.{listed}"
        )
    parts: Iterable[tuple[_Match, Array]] = ((each, each.own_part()) for each in matches.values())
    for match, values in list(parts) if file.is_checked_late else parts:
        target = match.held.slot.tensor
        tensors.copy_(target, tensor(values, tensors.dtype(target), tensors.device(target)))
    for layer, count in counters.values():
        entries.carry(layer, int(count[...].sum()))
    return report


def _absent(held: ModelEntry, matches: Mapping[int, _Match], report: WeightReport) -> list[str]:
    """The list for a tensor that the file does not have."""
    if id(held.slot.tensor) in matches:
        return report.tied
    return report.counters if held.is_counter else report.missing


def _unexpected(unused: Iterable[str], model: Module, held: list[ModelEntry]) -> list[str]:
    """Older files hold buffers that a model now computes, and Paddle's repeat recurrent weights."""
    known = {slot.name for slot in walking.slots(model)}
    recurrent = tuple(e.name.removesuffix(e.key) for e in held if e.kind == "recurrent")
    return [n for n in unused if n not in known and not (n.startswith(recurrent) and ".cell" in n)]


def _differ(first: _Match, second: _Match) -> bool:
    ours, theirs = (each.held.own.from_neutral(each.neutral()) for each in (first, second))
    return ours.tobytes() != theirs.astype(ours.dtype).tobytes()


def _as_arrays(state: Mapping[str, Any]) -> dict[str, Any]:
    def converted(value: Any) -> Any:
        if isinstance(value, Mapping):
            return _as_arrays(value)
        if backend().tensors.is_tensor(value):
            return exact_array(value)
        return np.asarray(value) if isinstance(value, (list, np.generic)) else value

    return {name: converted(value) for name, value in state.items()}
