"""Working out the layer types of a weight file's tensors, without the model that it is for."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.types import Array
from polymp.native import selecting
from polymp.porting import names
from polymp.porting.files import WeightFile
from polymp.support import listing
from polymp.weights import rules
from polymp.weights.entries import COUNTER, Entry, StoredForm


def entries_of(
    file: WeightFile, target: str, patterns: Mapping[str, str]
) -> list[tuple[Entry, StoredForm | None, Array]]:
    """List each tensor's neutral entry, its form in the file, and its values.

    `patterns` maps patterns for the names of layers or tensors to kinds of layer, and wins over the
    kinds that the file records. A batch counter that the file's framework lacks is added as 0, with
    no form. Matrices of unknown kind are refused if the framework `target` may lay them out
    differently.
    """
    prefix = names.wrapper_prefix(file.tensors)
    stored_names = {name.removeprefix(prefix): name for name in file.tensors}
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in stored_names):
            raise SetupError(f"{pattern!r} matches nothing in {file.origin}.")
    statistic = rules.layout_of("batch_norm", file.framework).names.get("running_mean")
    found: list[tuple[Entry, StoredForm | None, Array]] = []
    for name, stored in stored_names.items():
        key = name.rpartition(".")[2]
        layer, array = name.removesuffix(key), file.tensors[stored][...]
        kind = next(
            (kind for name_pattern, kind in patterns.items() if _matches(name, name_pattern)), None
        )
        if kind is None and rules.is_known(file.kinds.get(stored)):
            kind = file.kinds[stored]
        if kind is None and layer + (statistic or "running_mean") in stored_names:
            kind = "batch_norm"
        layout = rules.layout_of(kind, file.framework)
        key = next((neutral for neutral, native in layout.names.items() if native == key), key)
        transposed = key in layout.transposed
        entry = Entry(layer + key, array.shape[:: -1 if transposed else 1], kind)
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


def _matches(name: str, pattern: str) -> bool:
    return selecting.matches(name, pattern) or selecting.matches(name.rpartition(".")[0], pattern)
