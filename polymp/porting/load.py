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
from polymp.native.splits import local_shard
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
    """Load any framework's weights into a native or polymp model, converting them by layer type.

    Values are copied in place and cast to the model's dtypes. After an error the model is
    unchanged.

    Args:
        model: The model to fill, before any Trainer has sharded it.
        weights: A safetensors, .pt, .bin or .pdparams file, a model's folder, a folder of
            `oneflow.save`, a polymp checkpoint, or a state dict. No code in a file is run.
        source: The framework whose own layers the weights come from. By default the one that the
            file's format implies; for a state dict or foreign safetensors, "torch". `polymp.nn`
            layers have PyTorch's layout on every backend.
        rename: Regular expressions and replacements for the file's names, applied in order, or a
            function. None drops a tensor. A leading "module." is removed without a rule.
        strict: Refuse missing and unexpected tensors, and matrices of unknown layer types.

    Returns:
        A report of what was copied, transposed, renamed, cast or left out.

    Raises:
        SetupError: The weights cannot be read or do not fit the model, a rename rule matches
            nothing, or the model is sharded or belongs to another framework. One error lists every
            tensor that does not fit.

    Example:
        >>> layer = nn.Linear(2, 1, bias=False)
        >>> from_paddle = {"fc.weight": np.float32([[1], [2]])}  # Paddle's layout is [in, out]
        >>> report = polymp.load_weights(layer, from_paddle, "paddle", rename={"^fc.": ""})
        >>> report.transposed, polymp.to_numpy(layer.weight).tolist()
        (['weight'], [[1.0, 2.0]])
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
    """A model's tensor, with the file's tensor that fills it and the form that it has there."""

    entry: ModelEntry
    form: StoredForm
    stored: Stored

    def neutral(self) -> Array:
        return self.form.to_neutral(self.stored[...], self.entry.shape)

    def local_shard(self) -> Array:
        """Return this rank's shard in the layer's form, reading only that if the forms agree."""
        layer_form, split = self.entry.layer_form, self.entry.slot.split
        form = self.form
        if (layer_form.transposed, layer_form.flattened) == (form.transposed, form.flattened):
            return local_shard(self.stored, split)
        return local_shard(layer_form.from_neutral(self.neutral()), split)


def load_file(
    model: Module, file: WeightFile, rename: Renames | None = None, strict: bool = True
) -> WeightReport:
    """Do the work of `load_weights`, on a file that is already open."""
    walking.check_whole(model, "Load weights before making the Trainer, or use trainer.load.")
    model_entries, tensors = entries.describe(model), backend().tensors
    report = WeightReport(
        without_rule=entries.unknown_layers(model_entries, file.framework, strict)
    )
    prefix = names.wrapper_prefix([entry.name for entry in model_entries])
    found = names.renamed(file.tensors, rename, names.wrapper_prefix(file.tensors))
    unused = {prefix + name: stored_name for name, stored_name in found.items()}
    matches: dict[int, _Match] = {}
    problems: dict[str, list[str]] = {
        "misshapen": [],
        "of the wrong type": [],
        "tied, but unequal": [],
    }
    for entry in model_entries:
        form = entry.form_in(file.framework)
        if form is None or form.name not in unused:
            continue
        stored_name = unused.pop(form.name)
        match = _Match(entry, form, file.tensors[stored_name])
        dtypes = match.stored.dtype.name, tensors.dtype(entry.slot.tensor)
        first = matches.setdefault(id(entry.slot.tensor), match)
        if (shape := tuple(match.stored.shape)) != form.shape(entry.shape):
            problems["misshapen"].append(f"{stored_name} is {shape}, not {form.shape(entry.shape)}")
        elif is_float_dtype(dtypes[0]) != is_float_dtype(dtypes[1]):
            problems["of the wrong type"].append(f"{stored_name} is {dtypes[0]}, not {dtypes[1]}")
        elif first is not match and not problems["misshapen"] and _differ(first, match):
            problems["tied, but unequal"].append(f"{first.form.name} and {stored_name}")
        report.note(
            stored_name, entry.slot.name, form.transposed != entry.layer_form.transposed, dtypes
        )
    for entry in model_entries:
        if entry.slot.name not in report.copied:
            _list_for_absent(entry, matches, report).append(entry.slot.name)
    counters = {
        name: (layer, file.tensors[unused.pop(name)])
        for name, layer in entries.carried_counters(model_entries).items()
        if name in unused
    }
    report.counters += counters
    report.unexpected = sorted(unused[name] for name in _unexpected(unused, model, model_entries))
    if strict:
        problems = {"missing": report.missing, "unexpected": report.unexpected, **problems}
    if listed := listing.listed_problems(problems):
        raise SetupError(
            f"{file.origin}, read as {file.framework}'s, does not fit the model.{listed}"
        )
    parts: Iterable[tuple[_Match, Array]] = ((m, m.local_shard()) for m in matches.values())
    # If reading can still fail, read everything before the model is first changed.
    for match, values in list(parts) if file.is_checked_late else parts:
        target = match.entry.slot.tensor
        tensors.copy_(target, tensor(values, tensors.dtype(target), tensors.device(target)))
    for layer, count in counters.values():
        entries.carry(layer, int(count[...].sum()))
    return report


def _list_for_absent(
    entry: ModelEntry, matches: Mapping[int, _Match], report: WeightReport
) -> list[str]:
    """Return the report's list in which a tensor belongs if the file does not have it."""
    if id(entry.slot.tensor) in matches:
        return report.tied
    return report.counters if entry.is_counter else report.missing


def _unexpected(unused: Iterable[str], model: Module, model_entries: list[ModelEntry]) -> list[str]:
    """Return the file's unused names, less those that are harmless.

    Older files hold buffers that the model computes itself, and Paddle's repeat recurrent weights.
    """
    known = {slot.name for slot in walking.slots(model)}
    recurrent = tuple(e.name.removesuffix(e.key) for e in model_entries if e.kind == "recurrent")
    return [n for n in unused if n not in known and not (n.startswith(recurrent) and ".cell" in n)]


def _differ(first: _Match, second: _Match) -> bool:
    one, other = (match.entry.layer_form.from_neutral(match.neutral()) for match in (first, second))
    return one.tobytes() != other.astype(one.dtype).tobytes()


def _as_arrays(state: Mapping[str, Any]) -> dict[str, Any]:
    def converted(value: Any) -> Any:
        if isinstance(value, Mapping):
            return _as_arrays(value)
        if backend().tensors.is_tensor(value):
            return exact_array(value)
        return np.asarray(value) if isinstance(value, (list, np.generic)) else value

    return {name: converted(value) for name, value in state.items()}
