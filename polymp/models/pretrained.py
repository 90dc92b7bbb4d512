"""Loading a Hugging Face checkpoint into a Llama."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - teaches NumPy, and so safetensors, bfloat16
from safetensors import SafetensorError, safe_open

from polymp import layers
from polymp.arrays import tensor
from polymp.errors import SetupError
from polymp.interfaces.types import Module
from polymp.models.hub import ModelFiles
from polymp.models.llama import Llama
from polymp.parallel.mesh import current_mesh
from polymp.parallel.splits import own_shard, whole_shape
from polymp.registry import backend


def load_llama(source: str | os.PathLike[str] | ModelFiles) -> Llama:
    """A Llama with fp32 weights, from a folder or a hub id. Each rank reads only its slices.

    A folder with only a `config.json`, or the name "tiny", gives fresh weights.
    """
    files = source if isinstance(source, ModelFiles) else ModelFiles.find(source)
    if not files.weights:
        return Llama(files.config)
    with current_mesh().random.undrawn():
        model = Llama(files.config)
    _load(model, files.weights)
    return model


def _load(model: Module, paths: Sequence[Path]) -> None:
    with contextlib.ExitStack() as stack:
        stored: dict[str, Any] = {}
        for path in paths:
            try:
                file = stack.enter_context(safe_open(path, "numpy"))
            except (OSError, SafetensorError) as error:
                raise SetupError(f"Cannot read {path}: {error}") from error
            stored.update({name: file.get_slice(name) for name in file.keys()})  # noqa: SIM118
        for slot in _matched(layers.slots(model), stored, paths[0].parent):
            values = own_shard(stored[slot.name], slot.split)
            backend().tensors.copy_(slot.tensor, tensor(values, "float32"))


def _matched(slots: list[layers.Slot], stored: dict[str, Any], folder: Path) -> list[layers.Slot]:
    """The slots to fill. Either name of a tied weight will do."""
    wanted = [slot for slot in slots if slot.persistent]
    present = layers.distinct(slot for slot in wanted if slot.name in stored)
    filled = {id(slot.tensor) for slot in present}
    shapes = {slot.name: whole_shape(slot.tensor.shape, slot.split) for slot in present}
    problems = {
        "missing": [slot.name for slot in wanted if id(slot.tensor) not in filled],
        "unexpected": sorted(stored.keys() - {slot.name for slot in slots}),
        "misshapen": [
            f"{name} is {tuple(stored[name].get_shape())}, not {shape}"
            for name, shape in shapes.items()
            if tuple(stored[name].get_shape()) != shape
        ],
        "not floating": [name for name in shapes if "F" not in stored[name].get_dtype()],
    }
    listed = "".join(f"\n  {kind}: {layers.abridged(of)}" for kind, of in problems.items() if of)
    if listed:
        raise SetupError(f"The weights in {folder} do not fit its config.{listed}")
    return present
