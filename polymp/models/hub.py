"""The files of a language model: in a Hugging Face folder, on the hub, or of a training run."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from polymp.checkpoint import checksums, folders
from polymp.checkpoint.manifest import ATTACHMENTS, Manifest
from polymp.data.tokenizer import Tokenizer
from polymp.errors import SetupError
from polymp.lora.files import PEFT_CONFIG, PEFT_WEIGHTS, Adapter, read_peft, stored_adapter
from polymp.models.config import LlamaConfig
from polymp.models.ported import PortConfig
from polymp.porting.folder import COMPANIONS, CONSTANTS, PROGRAM
from polymp.support.storage import read_json
from polymp.weight_files import hub
from polymp.weight_files.companions import COMPANION_FILES, companions_in
from polymp.weight_files.files import WeightFile, joined, open_weights, weight_files

_GENERATION_CONFIG = "generation_config.json"
_WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
_UNSUPPORTED_WEIGHT_FILES = ("*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.npz", "*/*.safetensors")
_UNFINISHED_FILES = (
    "*.safetensors?*", "*.bin?*", "*.part", "*.partial", "*.crdownload", "*.download",
    ".cache/huggingface/download/*.incomplete",
)  # fmt: skip
_MAX_CONFIG_BYTES = 2**20


@dataclass(frozen=True)
class ModelFiles:
    """Where a model's config, weights and tokenizer are, found without loading a framework."""

    config: LlamaConfig | PortConfig
    weights: tuple[Path, ...] = ()
    """The weight files, or one checkpoint. Without any, the model starts from random weights."""
    folder: Path | None = None
    """The local folder with the tokenizer, if there is one: that of `source`, or a run's copy."""
    source: str | None = None
    """The folder's absolute path or the hub id; None for "tiny". For a run, where it started."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The whole `config.json`, with the keys that `config` does not have."""
    trained_on_bytes: bool = False
    """Whether a run had a text and no tokenizer."""
    base: str | None = None
    """A lasting name for `weights`, by which an adapter's checkpoint refers to them."""
    adapter: Adapter | None = None
    adapter_weights: Path | None = None
    """A checkpoint or a peft folder, unless `weights` include the adapter's."""

    @property
    def is_port(self) -> bool:
        return isinstance(self.config, PortConfig)

    def companions(self) -> dict[str, bytes]:
        """What a run keeps beside its weights, so that it is complete in itself."""
        return companions_in(
            self.folder, (PROGRAM, CONSTANTS, *COMPANIONS) if self.is_port else COMPANION_FILES
        )

    def open_weights(self) -> WeightFile:
        file = joined(str(self.weights[0].parent), list(self.weights))
        if path := self.adapter_weights:
            own = read_peft(path)[1] if (path / PEFT_CONFIG).exists() else open_weights(path)
            file.tensors |= own.tensors
        return file

    @staticmethod
    def find(source: str | os.PathLike[str], with_weights: bool = True) -> ModelFiles:
        """Locate and check the files of "tiny", a folder, a run or a hub id, downloading them."""
        if source == "tiny":
            return ModelFiles(LlamaConfig.tiny())
        folder, is_local = model_folder(source, with_weights), Path(source).expanduser().is_dir()
        if is_local and folders.holds_checkpoint(folder):
            if has_own_weights(folder):
                raise SetupError(
                    f"{source} holds both a model's weights and a run. Give {folders.find(folder)} "
                    "for the run, or move its checkpoints to another folder."
                )
            return _of_checkpoint(folders.find(folder), with_weights)
        if (folder / PEFT_CONFIG).exists() and not has_own_weights(folder):
            return _of_peft(folder)
        is_bare_port = (folder / PROGRAM).exists() and not (folder / "config.json").exists()
        settings = {} if is_bare_port else read_json(folder / "config.json", _MAX_CONFIG_BYTES)
        config = _config_of(folder, settings)
        weights = tuple(weight_files(folder)) if with_weights else ()
        if with_weights and not weights:
            _check_meant_to_be_fresh(source, folder, is_local)
        if not (folder / "tokenizer.json").exists() and any(folder.glob("tokenizer*")):
            raise SetupError(
                f"{source} has a tokenizer, but not as the tokenizer.json polymp reads."
            )
        name = str(folder.resolve() if is_local else source)
        return ModelFiles(config, weights, folder, name, settings, base=name if weights else None)

    def generation_config(self) -> dict[str, Any]:
        """The model's own, over the ids of special tokens that its config has."""
        path = self.folder / _GENERATION_CONFIG if self.folder else None
        own = read_json(path, _MAX_CONFIG_BYTES) if path and path.is_file() else {}
        return {k: v for k, v in self.settings.items() if k.endswith("_token_id")} | own

    def end_tokens(self) -> list[int]:
        ids = self.generation_config().get("eos_token_id")
        return [each for each in (ids if isinstance(ids, list) else [ids]) if isinstance(each, int)]

    def also_ending_at(self, token: int | None) -> dict[str, bytes]:
        """The companion files that must change for generating to stop at this token too."""
        if token is None or token in self.end_tokens():
            return {}
        settings = self.generation_config() | {"eos_token_id": [*self.end_tokens(), token]}
        settings.pop("_from_model_config", None)  # or transformers might prefer the config's ids
        return {_GENERATION_CONFIG: json.dumps(settings, indent=2).encode() + b"\n"}


def model_folder(source: str | os.PathLike[str], with_weights: bool) -> Path:
    """Return a local model's folder, or download a hub model and return its cached folder."""
    name = str(source)
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    if not hub.is_id(name):
        raise SetupError(
            f'The model {name!r} is not "tiny", a folder, or a hub id like owner/name.'
        )
    return hub.download(
        name,
        ["config.json", PEFT_CONFIG, PEFT_WEIGHTS, *COMPANION_FILES, *_WEIGHT_FILES * with_weights],
    )


def has_own_weights(folder: Path) -> bool:
    """Whether a folder is a model's, whatever checkpoints lie there too."""
    return (folder / "config.json").exists() and bool(weight_files(folder))


def _config_of(folder: Path | None, settings: dict[str, Any]) -> LlamaConfig | PortConfig:
    if folder and (folder / PROGRAM).exists():
        return PortConfig.read(folder, settings)
    return LlamaConfig.from_dict(settings)


def _of_checkpoint(checkpoint: Path, with_weights: bool) -> ModelFiles:
    manifest = Manifest.read(checkpoint)
    if not isinstance(settings := manifest.model.get("config"), dict):
        raise SetupError(
            f"{checkpoint} is the checkpoint of another model than polymp's Llama. Load it into "
            "that model with Trainer.load or polymp.load_weights."
        )
    folder, flags = tokenizer_folder(checkpoint), manifest.extra.get("flags")
    had_text = isinstance(flags, dict) and not str(flags.get("data")).lower().endswith(".npy")
    described = folder, manifest.model.get("source"), settings, had_text
    files = ModelFiles(_config_of(folder, settings), (checkpoint,) * with_weights, *described)
    if (adapter := stored_adapter(manifest.model, checkpoint)) and manifest.frozen:
        files = _on_its_base(files, adapter, checkpoint)
        _check_frozen(files, manifest, checkpoint)
        return files
    return replace(files, adapter=adapter, base=None if adapter else str(checkpoint.resolve()))


def _of_peft(folder: Path) -> ModelFiles:
    adapter, _ = read_peft(folder)
    files = _on_its_base(_base_of(adapter, folder), adapter, folder)
    return replace(files, folder=folder) if (folder / "tokenizer.json").exists() else files


def _on_its_base(files: ModelFiles, adapter: Adapter, path: Path) -> ModelFiles:
    base = _base_of(adapter, path)
    return replace(
        files, weights=base.weights, base=base.base, adapter=adapter, adapter_weights=path
    )


def _base_of(adapter: Adapter, path: Path) -> ModelFiles:
    needs = f"{path} holds only an adapter, and needs the weights of {adapter.base}."
    try:
        is_adapter = adapter.base and (Path(adapter.base).expanduser() / PEFT_CONFIG).exists()
        base = ModelFiles.find(adapter.base) if adapter.base and not is_adapter else None
    except SetupError as error:
        raise SetupError(f"{needs} {error}") from error
    if base is None or base.adapter or not base.weights:
        raise SetupError(f"{needs} That is no model with weights of its own.")
    return base


def _check_frozen(files: ModelFiles, manifest: Manifest, checkpoint: Path) -> None:
    tensors = files.open_weights().tensors
    for name, frozen in manifest.frozen.items():
        stored = next((tensors[each] for each in (name, *frozen.aliases) if each in tensors), None)
        found = None if stored is None else checksums.of_box([0] * len(stored.shape), stored[...])
        if found != int(frozen.checksum, 16):
            raise SetupError(f"{files.base} has another {name} than {checkpoint} was trained on.")


def tokenizer_folder(checkpoint: Path) -> Path | None:
    """Find the tokenizer that a run was trained with. Before format 3, it kept only a hash."""
    manifest = Manifest.read(checkpoint)
    if manifest.version >= 3:
        return checkpoint / ATTACHMENTS if manifest.read_attachments(checkpoint) else None
    if not (source := manifest.model.get("source")):
        return None
    needs = f"{checkpoint} needs the tokenizer of {source}, which its run started from."
    way_out = "Put that back, or resume with --model and a folder that has it."
    try:
        folder = model_folder(source, with_weights=False)
    except SetupError as error:
        raise SetupError(f"{needs} {error} {way_out}") from error
    if manifest.extra.get("tokenizer") not in (None, Tokenizer(folder).digest):
        raise SetupError(f"{needs} That has changed since. {way_out}")
    return folder


def _check_meant_to_be_fresh(source: object, folder: Path, is_local: bool) -> None:
    """Refuse a folder whose weights only failed to arrive, or are in a form that is not read."""

    def first(patterns: tuple[str, ...]) -> Path | None:
        found = (file for pattern in patterns for file in sorted(folder.glob(pattern)))
        return next((f for f in found if not folders.holds_checkpoint(f.parent)), None)

    if unfinished := first(_UNFINISHED_FILES):
        raise SetupError(
            f"{source} has no weights, but {unfinished.relative_to(folder)}, which looks like an "
            "unfinished download. Download the model again."
        )
    if (other := first(_UNSUPPORTED_WEIGHT_FILES)) or not is_local:
        only = f", only {other.relative_to(folder)}" if other else ""
        raise SetupError(f"{source} has no safetensors weights beside its config{only}.")
