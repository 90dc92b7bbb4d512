"""The manifest, which says what a checkpoint holds and where."""

from __future__ import annotations

import hashlib
import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from polymp.errors import SetupError
from polymp.interfaces.types import DTYPES
from polymp.support import storage

NAME = "manifest.json"
FORMAT, VERSION = "polymp-checkpoint", 3
ATTACHMENTS = "attachments"
NATIVE_STATE = "optimizer"
"""Begins the names of the tensors of an optimizer that only its own framework can run."""
_ADVICE = " Name an earlier checkpoint."


@dataclass(frozen=True)
class Part:
    """A box (a rectangular block) of a tensor, stored under `key` in a safetensors file."""

    file: str
    key: str
    offset: list[int]
    shape: list[int]
    crc32: int


@dataclass(frozen=True)
class StoredTensor:
    """A whole tensor in its neutral shape, and the parts that tile it."""

    dtype: str
    shape: list[int]
    parts: list[Part]


@dataclass(frozen=True)
class WeightInfo:
    """A weight's kind of layer, its other names if it is tied, and its count of updates."""

    layer: str | None
    aliases: list[str]
    updates: int


@dataclass(frozen=True)
class FrozenWeight:
    """A weight that a checkpoint leaves out, and that the model must already have."""

    shape: list[int]
    aliases: list[str]
    checksum: str


@dataclass(frozen=True)
class Manifest:
    """The contents of manifest.json, whose fields docs/checkpoints.md describes."""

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
    """The size in bytes of each tensor file, by name."""
    frozen: dict[str, FrozenWeight] = field(default_factory=dict)
    attachments: dict[str, str] = field(default_factory=dict)
    """The sha256 of each file in the subfolder of that name, such as a model's tokenizer."""
    version: int = VERSION
    extra_tree: Any = None
    """In place of `extra`, as `trees.encode` writes it, if JSON would not give it back equal."""

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, **asdict(self)}
        text = json.dumps({**content, "sha256": _digest(content)}, separators=(",", ":"))
        storage.write_durably(folder / NAME, text.encode() + b"\n")

    @staticmethod
    def read(folder: Path) -> Manifest:
        """Read a checkpoint's manifest, and refuse one that is damaged or of another version."""
        path = folder / NAME
        try:
            content = storage.read_json(path)
        except SetupError as error:
            if isinstance(error.__cause__, (FileNotFoundError, ValueError)):
                raise DamagedCheckpoint(f"{error}{_ADVICE}") from error
            raise
        if content.get("format") != FORMAT:
            raise SetupError(f"{path} is not the manifest of a polymp checkpoint.")
        if content.get("version") not in range(1, VERSION + 1):
            raise SetupError(
                f"{path} has format version {content.get('version')!r}, but this polymp reads "
                f"up to {VERSION}. Upgrade polymp."
            )
        if content.pop("sha256", None) != _digest(content):
            raise damaged(path, "its checksum is wrong")
        try:
            manifest = msgspec.convert(content, Manifest)
            manifest._check()
        except ValueError as error:
            raise damaged(path, f"it does not follow the format ({error})") from error
        return manifest

    def read_attachments(self, folder: Path) -> dict[str, bytes]:
        found = {}
        for name, digest in self.attachments.items():
            path = folder / ATTACHMENTS / name
            try:
                found[name] = path.read_bytes()
            except OSError as error:
                raise damaged(path, storage.reason_of(error)) from error
            if hashlib.sha256(found[name]).hexdigest() != digest:
                raise damaged(path, "its checksum is wrong")
        return found

    def _check(self) -> None:
        for name in *self.files, *self.attachments:
            if not is_inside(name) or (name in self.files and Path(name).name != name):
                raise ValueError(f"{name} lies outside the folder")
        for name in self.weights:
            if f"weight/{name}" not in self.tensors:
                raise ValueError(f"{name} has no values")
        stored_bytes = sum(self.files.values())
        for name, tensor in self.tensors.items():
            size = math.prod(tensor.shape)
            if sum(math.prod(part.shape) for part in tensor.parts) != size or size > stored_bytes:
                raise ValueError(f"the parts of {name} do not add up to it")
            if tensor.dtype not in DTYPES or any(p.file not in self.files for p in tensor.parts):
                raise ValueError(f"{name} has an unknown dtype or file")


class DamagedCheckpoint(SetupError):
    """A checkpoint's file cannot be trusted, so that only an earlier checkpoint can help."""

    @property
    def fault(self) -> str:
        return str(self).removesuffix(_ADVICE)


def is_inside(name: str) -> bool:
    return not (Path(name).is_absolute() or ".." in Path(name).parts)


def damaged(path: Path, reason: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(f"{path} is damaged: {reason}.{_ADVICE}")


def _digest(content: dict[str, Any]) -> str:
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
