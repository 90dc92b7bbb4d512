"""Loading weights of any framework into a model."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from polymp.errors import SetupError
from polymp.interfaces.types import HALF_DTYPES, Array, Module
from polymp.native import deferring, placeholders, walking
from polymp.registry import backend
from polymp.support import listing, storage
from polymp.weight_files import hub, values
from polymp.weight_files.files import WeightFile, open_weights, weights_in
from polymp.weight_files.matching import Fit, Match, fit
from polymp.weight_files.names import Renames
from polymp.weight_files.report import WeightReport
from polymp.weights import entries, rules


def load_weights(
    model: Module,
    weights: str | os.PathLike[str] | Mapping[str, Any],
    source: str | None = None,
    *,
    rename: Renames | None = None,
    strict: bool = True,
) -> WeightReport:
    """Load any framework's weights into a native or polymp model, converting them by layer type.

    Values are copied in place and cast to the model's dtypes. Attention weights are split or joined
    as the model needs them. After an error the model is unchanged.

    Args:
        model: The model to fill, before any Trainer has sharded it.
        weights: A safetensors, .pt, .bin or .pdparams file, a model's folder, a folder of
            `oneflow.save`, a polymp checkpoint, a hub id such as "timm/resnet18.a1_in1k", or a
            state dict. No code in a file is run.
        source: The framework whose own layers the weights come from. By default the one that the
            file's format implies, that of the layers whose state dict it is, or for a dict of
            arrays "torch". `polymp.nn` layers have PyTorch's layout on every backend.
        rename: Regular expressions and replacements for the file's names, applied in order, or a
            function. None drops a tensor. A leading "module." is removed without a rule.
        strict: Refuse missing and unexpected tensors, and matrices of unknown layer types.

    Returns:
        A report of what was copied, transposed, renamed, cast or left out.

    Raises:
        SetupError: The weights cannot be read or do not fit the model, their layout is unknown
            and matters, a rename rule matches nothing, or the model is sharded or belongs to
            another framework. One error lists every tensor that does not fit.

    Example:
        >>> layer = nn.Linear(2, 1, bias=False)
        >>> from_paddle = {"fc.weight": np.float32([[1], [2]])}  # Paddle's layout is [in, out]
        >>> report = polymp.load_weights(layer, from_paddle, "paddle", rename={"^fc.": ""})
        >>> report.transposed, polymp.to_numpy(layer.weight).tolist()
        (['weight'], [[1.0, 2.0]])
    """
    walking.check_module(model)
    if isinstance(weights, Mapping):
        file = _open_state_dict(weights, bool(deferring.unfilled(model)))
    elif isinstance(weights, str) and hub.is_id(weights):
        file = open_weights(hub.download_weights(weights))
        file.origin = weights
    else:
        file = open_weights(Path(weights).expanduser())
    file.set_framework(source, "source")
    return load_file(model, file, rename, strict)


def load_file(
    model: Module, file: WeightFile, rename: Renames | None = None, strict: bool = True
) -> WeightReport:
    """Do the work of `load_weights`, on a file that is already open."""
    walking.check_whole(model, "Load weights before making the Trainer, or use trainer.load.")
    if strict:
        file.check_readable("strict=False loads the rest.")
    model_entries = entries.describe(model)
    without_rule = entries.unknown_layers(model_entries, file.framework, strict)
    found = fit(model, model_entries, file, file.framework, rename)
    found.report.without_rule = without_rule
    found.report.unexpected += file.unreadable
    other_readings = (
        (other, fit(model, model_entries, file, other, rename))
        for other in rules.unlike(file.framework)
    )
    if problems := found.problems(strict):
        better = next((other for other, reading in other_readings if not reading.problems()), None)
        raise SetupError(
            f"{file.origin}, read as {file.framework}'s, does not fit the model."
            + listing.listed_problems(problems)
            + (f"\nIt fits as {better}'s. To read it so, {how_to_name(better)}." if better else "")
            + (f"\n{frozen_notice(file)}" if file.left_out and "missing" in problems else "")
        )
    for other, reading in other_readings if file.is_layout_assumed else ():
        if squares := _undecided(found, reading):
            raise unknown_layout(file, other, squares)
    # If reading can still fail, try everything before the model is first changed.
    for match in found.matches.values() if file.is_checked_late else ():
        match.local_shard()
    for match in found.matches.values():
        if (memory := placeholders.of(match.entry.slot.tensor)) is None:
            values.fill(match.entry.slot.tensor, match.local_shard())
        else:
            memory.make, memory.random_states = functools.partial(_read_late, match, file), []
            memory.stored_as = next((x for x in HALF_DTYPES if x == match.stored.dtype.name), None)
    for layer, count in found.counters:
        entries.carry(layer, int(count[...].sum()))
    return found.report


def _read_late(match: Match, file: WeightFile) -> Array:
    """Read a deferred weight, whose file may have gone since it was opened."""
    try:
        found = match.local_shard()
    except (OSError, SafetensorError) as error:
        message = f"Cannot read {file.origin} any more: {storage.reason_of(error)}."
        raise SetupError(message) from error
    return found.astype(np.float32) if found.dtype.name.startswith("float8") else found


def frozen_notice(file: WeightFile) -> str:
    return (
        f"{file.origin} leaves out {file.left_out} frozen weights. Load the base model first, and "
        "then these weights with strict=False, or the checkpoint with trainer.load."
    )


def how_to_name(framework: str) -> str:
    return f'pass source="{framework}" (to `polymp convert`, --from {framework})'


def unknown_layout(file: WeightFile, other: str, matrices: list[str]) -> SetupError:
    return SetupError(
        f"{file.origin} does not say whether it has {file.framework}'s layout or {other}'s, in "
        f"which these are transposed: {listing.abridged(matrices, 3)}. To settle it, "
        f"{how_to_name(file.framework)}, or likewise {other}."
    )


def _undecided(chosen: Fit, other: Fit) -> list[str]:
    """List the matrices that another reading would turn around, if that one fits no worse."""
    if other.misfits or len(other.matches) < len(chosen.matches):
        return []
    turned = set(chosen.report.transposed) ^ set(other.report.transposed)
    return [
        match.entry.slot.name
        for match in chosen.matches.values()
        if match.entry.slot.name in turned and max(match.entry.shape) > 1
    ]


def _open_state_dict(state: Mapping[str, Any], is_deferred: bool) -> WeightFile:
    layouts: set[str | None] = set()

    def converted(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: converted(each) for name, each in value.items()}
        if backend().tensors.is_tensor(value):
            if value.ndim == 2 and not rules.agree(backend().name, rules.NEUTRAL):
                makers = {"polymp": rules.NEUTRAL, "framework": backend().name}
                layouts.add(makers.get(backend().tensors.maker(value)))
            return values.as_array(value)
        # A deferred weight is read later, when the caller may have changed the array.
        is_copied = isinstance(value, (list, np.generic)) or (
            is_deferred and isinstance(value, np.ndarray)
        )
        return np.array(value) if is_copied else value

    file = weights_in(converted(state), "The state dict")
    if layouts - {rules.NEUTRAL}:
        file.is_layout_assumed = True
        file.set_framework(layouts.pop() if len(layouts) == 1 else None, "The layout")
    return file
