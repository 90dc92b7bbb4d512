"""An adapter apart from its model: in a checkpoint, or in a folder as peft saves it."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.types import Array, Shape
from polymp.native.arrays import contiguous
from polymp.support import storage
from polymp.support.listing import abridged
from polymp.weight_files import files
from polymp.weight_files.files import Stored, WeightFile

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX, _A, _B = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
# peft's settings that are read here, or change nothing once the weights are there. Any other must
# be off, or have one of the values below.
_HARMLESS = {
    "r", "lora_alpha", "use_rslora", "lora_dropout", "base_model_name_or_path", "revision",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "inference_mode",
    "auto_mapping", "peft_version", "megatron_core", "qalora_group_size", "eva_config",
}  # fmt: skip
_ALLOWED: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],  # others change the base weights
}


@dataclass(frozen=True)
class Adapter:
    """The arguments of `add_lora`, as a checkpoint's manifest has them under "model"."""

    rank: int
    alpha: float
    layers: list[str]
    base: str | None = None
    """The folder or hub id of the frozen weights."""
    dropout: float = 0.0


@dataclass
class _Merged:
    """A stored weight with its adapter added, computed when it is read."""

    base: Stored
    first: Stored
    second: Stored
    scale: float
    dtype: np.dtype[Any] = field(default=np.dtype(np.float32))

    @property
    def shape(self) -> Shape:
        return self.base.shape

    def __getitem__(self, index: Any) -> Array:
        parts = self.base, self.first, self.second
        base, first, second = (each[...].astype(np.float32) for each in parts)
        return np.asarray((base + second @ first * np.float32(self.scale))[index])


def merged(file: WeightFile, adapter: Adapter) -> WeightFile:
    """The weights of a Llama and its adapter, as those of a plain one."""
    tensors = dict(file.tensors)
    for layer in adapter.layers:
        first, second, base = (tensors.pop(layer + each, None) for each in (_A, _B, ".weight"))
        if (
            base is None
            or first is None
            or second is None
            or (second.shape[0], first.shape[1]) != tuple(base.shape)
        ):
            raise SetupError(f"The adapter of {layer} does not fit {adapter.base}.")
        tensors[f"{layer}.weight"] = _Merged(base, first, second, adapter.alpha / adapter.rank)
    return replace(file, tensors=tensors)


def stored_adapter(described: Mapping[str, Any], origin: Path) -> Adapter | None:
    """Read what a checkpoint's manifest says under "model"."""
    return _checked(described["lora"], origin) if described.get("lora") else None


def read_peft(folder: Path) -> tuple[Adapter, WeightFile]:
    """Read a peft folder, and refuse what polymp does not implement."""
    path = folder / PEFT_CONFIG
    config = storage.read_json(path)
    for name, value in config.items():
        if value and name not in _HARMLESS and value not in _ALLOWED.get(name, []):
            raise SetupError(
                f"{path} sets {name} to {value!r:.60}, which polymp does not implement."
            )
    file = files.open_weights(folder)
    file.tensors = {name.removeprefix(_PREFIX): each for name, each in file.tensors.items()}
    if others := [
        name for name in file.tensors if not name.endswith((_A, _B)) or "_proj" not in name
    ]:
        raise SetupError(
            f"{folder} has {abridged(others)}, but polymp adapts only the projections."
        )
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    settings = {
        "rank": config.get("r", 8),
        "alpha": config.get("lora_alpha", 8),
        "layers": [name.removesuffix(_A) for name in file.tensors if name.endswith(_A)],
        "base": f"{base}@{revision}" if revision else base,
        "dropout": config.get("lora_dropout") or 0.0,
    }
    adapter = _checked(settings, path)
    scaled = adapter.alpha * math.sqrt(adapter.rank) if config.get("use_rslora") else adapter.alpha
    return replace(adapter, alpha=scaled), file


def write_peft(
    folder: Path,
    adapter: Adapter,
    file: WeightFile,
    companions: Mapping[str, bytes],
    overwrite: bool,
    own: tuple[str, ...],
) -> None:
    """Write a folder that peft loads. `own` has patterns for the `companions` of any model."""
    base, _, revision = (adapter.base or "").partition("@")
    is_folder = Path(adapter.base or "").is_absolute()
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base if is_folder else base or None,
        "revision": None if is_folder else revision or None,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_dropout": adapter.dropout,
        "target_modules": adapter.layers,
    }
    names = [layer + part for layer in adapter.layers for part in (_A, _B)]
    arrays = {_PREFIX + name: contiguous(file.tensors[name][...]) for name in names}
    with storage.atomic_output(folder, overwrite, (PEFT_CONFIG, PEFT_WEIGHTS, *own)) as draft:
        storage.write_files(
            draft, {**companions, PEFT_CONFIG: json.dumps(config, indent=2).encode()}
        )
        files.write_safetensors(draft / PEFT_WEIGHTS, arrays, {})


def _checked(settings: Mapping[str, Any], origin: Path) -> Adapter:
    try:
        adapter = msgspec.convert(settings, Adapter)
        if not (adapter.rank > 0 and adapter.layers):
            raise ValueError("it has no rank, or no layers")
    except ValueError as error:
        raise SetupError(f"The adapter in {origin} is not valid: {error}.") from error
    return adapter
