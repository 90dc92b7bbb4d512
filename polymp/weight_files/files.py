"""Opening and writing weight files of every supported format."""

from __future__ import annotations

import json
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from polymp import registry
from polymp.checkpoint import folders
from polymp.checkpoint.reader import CheckpointReader
from polymp.errors import SetupError
from polymp.interfaces.types import Array, Shape
from polymp.interfaces.weights import PolympState, WeightFormat
from polymp.native.arrays import contiguous
from polymp.support import listing, storage
from polymp.support.tree import tree_leaves
from polymp.weight_files import pickles, safetensors_reader
from polymp.weights.rules import NEUTRAL

SAFETENSORS = ".safetensors"
_LAYOUT, _KINDS = "polymp.layout", "polymp.layers"
_NESTED_UNDER = ("state_dict", "model_state_dict", "model", "module", "net", "weights")
_MAIN_STEMS = ("model", "pytorch_model", "model_state")


class Stored(Protocol):
    """A file's tensor: an array, or an object that reads from disk when it is sliced."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def __getitem__(self, index: Any, /) -> Array: ...


@dataclass
class WeightFile:
    """The tensors of an opened file, folder or state dict, which messages call `origin`."""

    origin: str
    tensors: dict[str, Stored]
    framework: str = NEUTRAL
    """The framework whose layout the file's format implies."""
    kinds: dict[str, str | None] = field(default_factory=dict)
    """Each tensor's kind of layer, if polymp wrote the file."""
    model: dict[str, Any] = field(default_factory=dict)
    """What a checkpoint says of its model."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """That of a safetensors file."""
    is_checked_late: bool = False
    """Whether damage may show only as a tensor is read."""
    left_out: int = 0
    """How many frozen weights a checkpoint was saved without."""
    unreadable: list[str] = field(default_factory=list)
    """The names of its other tensors, such as sparse or quantized ones."""
    checkpoint: Path | None = None
    is_layout_assumed: bool = False
    """Whether `framework` is a mere default, because the file may as well be another's."""

    def check_readable(self, way_out: str) -> None:
        if self.unreadable:
            raise SetupError(
                f"{self.origin} has tensors that are sparse, quantized or of a dtype that polymp "
                f"does not read: {listing.abridged(self.unreadable)}. {way_out}"
            )

    def set_framework(self, name: str | None, setting: str) -> None:
        """Take the user's word for the layout, if there is one. `setting` is for the error."""
        if name is not None:
            self.framework, self.is_layout_assumed = registry.find(name, setting).name, False


def formats() -> dict[str, WeightFormat]:
    """Return each backend's own file format by the backend's name. No framework is imported."""
    found = {name: spec.weight_format for name, spec in registry.specs().items()}
    return {name: pkgutil.resolve_name(where)() for name, where in found.items() if where}


def open_weights(path: Path) -> WeightFile:
    """Open the weights at `path`, whatever their format.

    The path is a file, an index of several files, a model's folder, a folder of `oneflow.save`, a
    checkpoint or a run's folder.
    """
    if not path.exists():
        raise SetupError(f"{path} does not exist.")
    if path.name.endswith(".index.json"):
        return joined(str(path), list(listed_in(path)))
    if path.suffix.lower() == SAFETENSORS and path.is_file():
        return _open_safetensors(path)
    for framework, format in formats().items():
        if format.recognises(path):
            return _open_native(path, format, framework)
    if path.is_dir() and folders.holds_checkpoint(path):
        return _open_checkpoint(CheckpointReader(folders.find(path)))
    if path.is_dir() and (files := weight_files(path)):
        return joined(str(path), files)
    raise SetupError(f"{path} holds no weights that polymp reads: {_readable()}.")


def weight_files(folder: Path) -> list[Path]:
    """List the weight files of a model's folder, preferring safetensors to other formats."""
    for suffix in suffixes():
        found = sorted(
            file for file in folder.glob(f"*{suffix}") if "training_args" not in file.name
        )
        indexes = sorted(folder.glob(f"*{suffix}.index.json"))
        # As in transformers, a whole file wins over an index, which an earlier save may have left.
        whole = [
            file
            for file in found
            if file.stem in _MAIN_STEMS or folder / f"{file.name}.index.json" in indexes
        ]
        if whole or indexes or found:
            return whole[:1] or (listed_in(indexes[0]) if indexes else found)
    return []


def listed_in(index: Path) -> list[Path]:
    """List the files that a Hugging Face index names, all of which must lie beside it."""
    listed = storage.read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise SetupError(f"{index} has no weight_map.")
    names = sorted({str(name) for name in listed.values()})
    for name in names:
        is_plain = Path(name).name == name and not name.endswith(".json")
        if not is_plain or not (index.parent / name).is_file():
            raise SetupError(f"{index} lists {name}, which is no weight file in that folder.")
    return [index.parent / name for name in names]


def joined(origin: str, paths: list[Path]) -> WeightFile:
    """Open several weight files as one, and refuse a name that two of them have."""
    first, *rest = map(open_weights, paths)
    for other in rest:
        if twice := sorted(first.tensors.keys() & other.tensors.keys()):
            raise SetupError(
                f"{other.origin} and another file both hold {twice[0]}. Name one file."
            )
        first.tensors |= other.tensors
        first.kinds |= other.kinds
        first.unreadable += other.unreadable
    first.origin = origin
    return first


def framework_for(path: Path, target: str | None) -> str:
    """Return the framework whose layout a new file gets. The suffix must suit `target`."""
    suffix = path.suffix.lower()
    implied = next((name for name, format in formats().items() if suffix in format.suffixes), None)
    if target is None:
        if implied is None and suffix != SAFETENSORS:
            raise SetupError(f"Name the framework for {path}, or end it in one of {_readable()}.")
        return implied or NEUTRAL
    name = registry.find(target, "target").name
    own = formats()[name].suffixes if name in formats() else None
    if suffix != SAFETENSORS and (own is None or implied != (name if own else None)):
        endings = " or ".join([*(own or ()), SAFETENSORS]) + (", or be a folder" * (own == ()))
        raise SetupError(f"{path} is no name for {name}'s weights; it must end in {endings}.")
    return name


def write_weights(
    path: Path,
    arrays: Mapping[str, Array],
    framework: str,
    kinds: Mapping[str, str | None],
    overwrite: bool,
) -> None:
    """Write arrays atomically, as safetensors or in the framework's own format, by the suffix."""
    arrays = {name: contiguous(array) for name, array in arrays.items()}
    format = None if path.suffix.lower() == SAFETENSORS else formats()[framework]
    with storage.atomic_output(path, overwrite, format.folder_contents if format else ()) as draft:
        if format:
            format.write(draft, arrays)
        else:
            write_safetensors(draft, arrays, {_LAYOUT: framework, _KINDS: json.dumps(kinds)})


def write_safetensors(path: Path, arrays: dict[str, Array], metadata: dict[str, str]) -> None:
    path.touch()
    mode = path.stat().st_mode  # the library may replace the file with a private one
    try:
        save_file(arrays, path, {"format": "pt", **metadata})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


def _open_safetensors(path: Path, implied: str | None = None) -> WeightFile:
    """Open safetensors. `implied` is the framework that the file's name points to, if any."""
    try:
        tensors, unreadable, metadata = safetensors_reader.read(path)
        kinds = dict(json.loads(metadata.get(_KINDS, "{}")))
    except (OSError, SafetensorError, ValueError, TypeError) as error:
        raise SetupError(f"Cannot read {path}: {error}") from error
    # transformers and its kin write "pt". `paddle.save` and the bare library write nothing.
    written_by = NEUTRAL if metadata.get("format") == "pt" else None
    file = WeightFile(
        str(path), dict(tensors), kinds=kinds, metadata=metadata, unreadable=unreadable
    )
    file.is_layout_assumed = True
    file.set_framework(metadata.get(_LAYOUT) or written_by or implied, f"The layout of {path}")
    return file


def _open_checkpoint(reader: CheckpointReader) -> WeightFile:
    file = WeightFile(str(reader.folder), {}, model=reader.manifest.model, is_checked_late=True)
    file.left_out, file.checkpoint = len(reader.manifest.frozen), reader.folder
    for first, info in reader.manifest.weights.items():
        for name in (first, *info.aliases):
            file.tensors[name], file.kinds[name] = reader.tensor(f"weight/{first}"), info.layer
    return file


def _open_native(path: Path, format: WeightFormat, framework: str) -> WeightFile:
    try:
        is_safetensors = path.is_file() and safetensors_reader.recognises(path)
        content = None if is_safetensors else format.read(path)
    except Exception as error:  # a damaged pickle can raise anything
        raise SetupError(f"Cannot read {path}: {storage.reason_of(error)}.") from error
    if is_safetensors:
        # Anyone may call a file ".bin", so only another framework's ending says whose it is.
        return _open_safetensors(path, None if framework == NEUTRAL else framework)
    return weights_in(content, str(path), framework)


def weights_in(content: Any, origin: str, framework: str = NEUTRAL) -> WeightFile:
    """Take a state dict's arrays, looking under keys such as "model" of a script's own dict."""
    while isinstance(content, Mapping):
        inner = [key for key in _NESTED_UNDER if isinstance(content.get(key), Mapping)]
        if not inner:
            break
        content = content[inner[0]]
    items = content.items() if isinstance(content, Mapping) else ()
    found = {str(k): v for k, v in items if isinstance(v, np.ndarray) and v.dtype != object}
    unreadable = [str(k) for k, v in items if pickles.UnreadableTensor in map(type, tree_leaves(v))]
    if not (found or unreadable):
        keys = f" Its keys: {list(content)[:12]}." if isinstance(content, Mapping) else ""
        raise SetupError(f"{origin} holds no state dict. Save model.state_dict().{keys}")
    framework = NEUTRAL if isinstance(content, PolympState) else framework
    return WeightFile(origin, dict(found), framework, unreadable=unreadable)


def suffixes() -> list[str]:
    """List the endings of the weight files that polymp reads."""
    return [SAFETENSORS, *(suffix for format in formats().values() for suffix in format.suffixes)]


def _readable() -> str:
    return ", ".join(suffixes())
