"""Saving a model's weights in the format and layout of any framework."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from polymp.distributed.mesh import current_mesh
from polymp.distributed.messages import failing_together
from polymp.errors import check_choice
from polymp.interfaces.types import FLOAT_DTYPES, Array, Module
from polymp.native import deferring, walking
from polymp.native.arrays import dtype_name, numpy_dtype
from polymp.native.splits import gathered
from polymp.registry import backend
from polymp.weight_files import files, grouping, names, values
from polymp.weight_files.grouping import Candidate
from polymp.weight_files.names import Renames
from polymp.weight_files.report import WeightReport
from polymp.weights import entries
from polymp.weights.entries import Entry, StoredForm


def save_weights(
    model: Module,
    path: str | os.PathLike[str],
    target: str | None = None,
    *,
    dtype: str | None = None,
    rename: Renames | None = None,
    strict: bool = True,
    overwrite: bool = False,
) -> WeightReport:
    """Save a native or polymp model's weights in the format and layout of any framework.

    It is the inverse of `load_weights`. Every rank calls it, and the first one writes. Weights that
    tensor ranks split are saved whole. A framework's own attention and recurrent layers are written
    as the target's own expect them.

    Args:
        model: The model, which no Trainer may have sharded.
        path: Its ending picks the format: .safetensors, .pt, .bin or .pdparams. For OneFlow's own
            format, name a folder and the target.
        target: The framework whose own layers will load it. By default the one that the ending
            implies; for safetensors, "torch".
        dtype: The dtype in which to store floating tensors, such as "bf16". By default their own.
        rename: As for `load_weights`, from the target's names to those in the file.
        strict: Refuse matrices of unknown layer types.
        overwrite: Replace what is at `path`.

    Returns:
        A report of what was written, transposed, renamed or cast.

    Raises:
        SetupError: `path` exists, cannot be written or does not suit `target`; `dtype` is not
            floating; a rename rule matches nothing; `strict` refuses a layer; or the model is
            sharded or belongs to another framework.

    Example:
        >>> print(polymp.save_weights(nn.Linear(2, 3), "layer.pdparams"))  # from any backend
        2 tensors copied
          1 transposed: weight
    """
    walking.check_module(model)
    walking.check_whole(model, "Use trainer.save, and then `polymp convert`.")
    deferring.check_filled(model)
    while isinstance(model, backend().precision_wrapper):
        model = model.module
    path = Path(path).expanduser()
    framework, model_entries = files.framework_for(path, target), entries.describe(model)
    report = WeightReport(without_rule=entries.unknown_layers(model_entries, framework, strict))
    tensors: list[tuple[Entry, StoredForm | None, Array]] = [
        (entry, entry.layer_form, values.as_array(gathered(entry.slot.tensor, entry.slot.split)))
        for entry in model_entries
    ]
    for name, layer in entries.carried_counters(model_entries).items():
        tensors.append((Entry(name, (), "batch_norm"), None, entries.carried(layer)))
    arrays, kinds = converted(tensors, framework, report, dtype, rename)
    mesh = current_mesh()
    with failing_together(mesh.world_group):
        if mesh.rank == 0:
            files.write_weights(path, arrays, framework, kinds, overwrite)
    return report


def converted(
    tensors: Iterable[tuple[Entry, StoredForm | None, files.Stored]],
    framework: str,
    report: WeightReport,
    dtype: str | None = None,
    rename: Renames | None = None,
) -> tuple[dict[str, Array], dict[str, str | None]]:
    """Convert tensors to a framework's layout, and return their arrays and layer kinds by name.

    Each tensor comes with the form that its array has. That is None for a batch counter that the
    source does not store.
    """
    if dtype is not None:
        check_choice("dtype", dtype := dtype_name(dtype), FLOAT_DTYPES)
    wanted = {}
    for entry, source_form, stored in tensors:
        form = entry.form_in(framework)
        if (form is None) != (source_form is None):
            report.counters.append(entry.name)
        if form is not None:
            source = source_form or form
            turned = form.from_neutral(source.to_neutral(stored[...], entry.shape))
            wanted[form.name] = Candidate(
                turned,
                (source.name,),
                transposed=source.transposed != form.transposed,
                kind=entry.kind,
            )
    wanted = grouping.in_grouping_of(framework, wanted)
    arrays, kinds = {}, {}
    for name, old in names.renamed(wanted, rename).items():
        tensor = wanted[old]
        array = tensor.stored[...]
        if dtype and values.family(array.dtype.name) == "float":
            with np.errstate(over="ignore"):
                array = array.astype(numpy_dtype(dtype))
        arrays[name], kinds[name] = array, tensor.kind
        report.note(
            tensor.origin, name, tensor.transposed, (tensor.stored.dtype.name, array.dtype.name)
        )
    return arrays, kinds
