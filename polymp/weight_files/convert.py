"""Working out the layer types of a weight file's tensors, without the model that it is for."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from polymp.errors import SetupError
from polymp.native import selecting
from polymp.support import listing
from polymp.weight_files import grouping, names
from polymp.weight_files.files import Stored, WeightFile
from polymp.weights import recurrent, rules
from polymp.weights.entries import COUNTER, Entry, StoredForm


def entries_of(
    file: WeightFile, target: str, patterns: Mapping[str, str]
) -> list[tuple[Entry, StoredForm | None, Stored]]:
    """List each tensor's neutral entry, its form in the file, and its values, not yet read.

    `patterns` maps patterns for the names of layers or tensors to kinds of layer, and wins over the
    kinds that the file records. A batch counter that the file's framework lacks is added as 0, with
    no form. Matrices of unknown kind are refused if the framework `target` may lay them out
    differently.
    """
    plain = names.renamed(file.tensors, None, names.wrapper_prefix(file.tensors))
    tensors = grouping.with_flat_names(
        {new: grouping.Candidate(file.tensors[old], (old,)) for new, old in plain.items()}
    )
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in tensors):
            raise SetupError(f"{pattern!r} matches nothing in {file.origin}.")
    found: list[tuple[Entry, StoredForm | None, Stored]] = []
    for name, tensor in tensors.items():
        key, stored = name.rpartition(".")[2], tensor.origin
        layer, array = name.removesuffix(key), tensor.stored
        kind = next(
            (kind for name_pattern, kind in patterns.items() if _matches(name, name_pattern)), None
        )
        if kind is None and rules.is_known(file.kinds.get(stored)):
            kind = file.kinds[stored]
        kind = kind or _evident_kind(name, tensors, file.framework)
        layout = rules.layout_of(kind, file.framework)
        key = next((neutral for neutral, native in layout.names.items() if native == key), key)
        transposed = key in layout.transposed
        entry = Entry(layer + key, tuple(array.shape)[:: -1 if transposed else 1], kind)
        found.append((entry, StoredForm(stored, transposed), array))
        if key == "running_mean" and COUNTER in layout.absent:
            found.append((Entry(layer + COUNTER, (), kind), None, np.zeros((), np.int64)))
    doubtful = [entry.name for entry, _, _ in found if entry.kind is None and len(entry.shape) == 2]
    if doubtful and not rules.agree(file.framework, target):
        raise SetupError(
            f"{file.origin} does not say which of these matrices belong to linear layers, and "
            f"shapes cannot tell: {listing.abridged(doubtful)}. Give --model, or cover each with "
            "--linear or --keep."
        )
    return found


def _evident_kind(name: str, others: Collection[str], framework: str) -> str | None:
    """Return the kind of layer that a tensor's name gives away, with the names beside it."""
    layer, _, key = name.rpartition(".")
    statistic = rules.layout_of("batch_norm", framework).names.get("running_mean", "running_mean")
    if name.removesuffix(key) + statistic in others:
        return "batch_norm"
    if recurrent.FLAT.fullmatch(name):
        return "recurrent"
    if grouping.is_packed(name):
        return "attention"
    packed = (layer.removesuffix("out_proj") + each for each in ("in_proj_weight", "q_proj_weight"))
    return "linear" if layer.endswith("out_proj") and any(n in others for n in packed) else None


def _matches(name: str, pattern: str) -> bool:
    return selecting.matches(name, pattern) or selecting.matches(name.rpartition(".")[0], pattern)
