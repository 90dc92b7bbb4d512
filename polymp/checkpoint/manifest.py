"""The manifest, which says what a checkpoint holds and where."""

from __future__ import annotations

import hashlib
import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from polymp.errors import SetupError
from polymp.interfaces.types import DTYPES
from polymp.support import storage

NAME = "manifest.json"
FORMAT, VERSION = "polymp-checkpoint", 1


@dataclass(frozen=True)
class Part:
    """A box of a tensor, stored under `key` in a safetensors file."""

    file: str
    key: str
    offset: list[int]
    shape: list[int]
    crc32: int


@dataclass(frozen=True)
class StoredTensor:
    dtype: str
    shape: list[int]
    parts: list[Part]


@dataclass(frozen=True)
class WeightInfo:
    layer: str | None
    aliases: list[str]
    updates: int


@dataclass(frozen=True)
class Manifest:
    step: int
    updates: int
    skips_in_a_row: int
    written_by: dict[str, Any]
    optimizer: dict[str, Any]
    schedule: dict[str, Any]
    loss_scale: dict[str, float] | None
    model: dict[str, Any]
    extra: dict[str, Any]
    weights: dict[str, WeightInfo]
    tensors: dict[str, StoredTensor]
    files: dict[str, int]
    """Each one's size in bytes."""

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, "version": VERSION, **asdict(self)}
        text = json.dumps({**content, "sha256": _digest(content)}, separators=(",", ":"))
        storage.write_durably(folder / NAME, text.encode() + b"\n")

    @staticmethod
    def read(folder: Path) -> Manifest:
        path = folder / NAME
        content = storage.read_json(path)
        if content.get("format") != FORMAT:
            raise SetupError(f"{path} is not the manifest of a polymp checkpoint.")
        if content.get("version") != VERSION:
            raise SetupError(
                f"{path} has format version {content.get('version')!r}, but this polymp reads "
                f"up to {VERSION}. Upgrade polymp."
            )
        if content.pop("sha256", None) != _digest(content):
            raise damaged(path, "its checksum is wrong")
        del content["format"], content["version"]
        try:
            content["weights"] = {k: WeightInfo(**each) for k, each in content["weights"].items()}
            content["tensors"] = {k: _tensor(each) for k, each in content["tensors"].items()}
            manifest = Manifest(**content)
            manifest._check()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise damaged(path, f"it does not follow the format ({error!r})") from error
        return manifest

    def _check(self) -> None:
        for name in self.files:
            if Path(name).name != name:
                raise ValueError(f"{name} lies outside the folder")
        for name in self.weights:
            if f"weight/{name}" not in self.tensors:
                raise ValueError(f"{name} has no values")
        room = sum(self.files.values())
        for name, each in self.tensors.items():
            size = math.prod(each.shape)
            if sum(math.prod(part.shape) for part in each.parts) != size or size > room:
                raise ValueError(f"the parts of {name} do not add up to it")
            if each.dtype not in DTYPES or any(p.file not in self.files for p in each.parts):
                raise ValueError(f"{name} has an unknown dtype or file")


def damaged(path: Path, reason: str) -> SetupError:
    return SetupError(f"{path} is damaged: {reason}. Name an earlier checkpoint.")


def _tensor(content: dict[str, Any]) -> StoredTensor:
    return StoredTensor(content["dtype"], content["shape"], [Part(**p) for p in content["parts"]])


def _digest(content: dict[str, Any]) -> str:
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
