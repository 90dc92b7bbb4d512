"""The files of a Hugging Face model, in a folder or on the hub."""

from __future__ import annotations

import importlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.types import Array
from polymp.models.config import LlamaConfig

_INDEX = "model.safetensors.index.json"
_DOWNLOADED = ["config.json", "tokenizer.json", "model*.safetensors", _INDEX]
_PICKLES = ("pytorch_model*.bin", "*.pth", "*.pt", "*.pdparams", "*.gguf")


@dataclass(frozen=True)
class ModelFiles:
    config: LlamaConfig
    weights: tuple[Path, ...] = ()
    """No files means fresh weights."""
    tokenizer: Path | None = None
    """Without one, tokens are UTF-8 bytes."""

    @staticmethod
    def find(source: str | os.PathLike[str]) -> ModelFiles:
        """`source` is "tiny", a folder or a hub id."""
        if source == "tiny":
            return ModelFiles(LlamaConfig.tiny())
        folder = Path(source).expanduser()
        is_local = folder.is_dir()
        if not is_local:
            folder = _download(str(source))
        config = LlamaConfig.from_dict(_read_json(folder / "config.json"))
        weights = _weight_files(folder)
        if not weights and (not is_local or any(any(folder.glob(each)) for each in _PICKLES)):
            raise SetupError(f"{source} has no safetensors weights, which are all polymp reads.")
        tokenizer = folder / "tokenizer.json"
        if not tokenizer.exists() and any(folder.glob("tokenizer*")):
            raise SetupError(
                f"{source} has a tokenizer, but not as the tokenizer.json polymp reads."
            )
        return ModelFiles(config, weights, tokenizer if tokenizer.exists() else None)

    def encode(self, text: str) -> Array:
        """Token ids, with no special tokens added."""
        if self.tokenizer is None:
            ids = np.frombuffer(text.encode(), np.uint8)
        else:
            ids = np.array(_tokenize(self.tokenizer, text), np.int32)
        if ids.size and int(ids.max()) >= self.config.vocab_size:
            raise SetupError(
                f"The text has the token id {ids.max()}, but the model's vocab_size is "
                f"{self.config.vocab_size}."
            )
        return ids


def _tokenize(path: Path, text: str) -> list[int]:
    reader = _import_extra("tokenizers").Tokenizer
    # The file may ask for padding or truncation, which would silently cut a long text.
    settings = {**_read_json(path), "padding": None, "truncation": None}
    try:
        tokenizer = reader.from_str(json.dumps(settings))
        if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
            tokenizer = tokenizer.compile()
    except Exception as error:  # the library raises nothing more specific
        raise SetupError(f"Cannot read {path}: {error}") from error
    return list(tokenizer.encode(text, add_special_tokens=False).ids)


def _download(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or Path(name).parent.is_dir():
        raise SetupError(
            f'The model {name!r} is not "tiny", a folder, or a hub id like owner/name.'
        )
    hub = _import_extra("huggingface_hub")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=_DOWNLOADED))
    except Exception as error:  # of the hub's client, or of its HTTP library
        reason = (str(error).splitlines() or [type(error).__name__])[0]
        raise SetupError(f"{name} is no folder, and the hub did not give it: {reason}") from error


def _weight_files(folder: Path) -> tuple[Path, ...]:
    if not (folder / _INDEX).exists():
        single = folder / "model.safetensors"
        return (single,) if single.exists() else tuple(sorted(folder.glob("*.safetensors")))
    listed = _read_json(folder / _INDEX).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise SetupError(f"{folder / _INDEX} has no weight_map.")
    names = sorted({str(name) for name in listed.values()})
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise SetupError(f"{folder / _INDEX} lists {name}, which is no file in that folder.")
    return tuple(folder / name for name in names)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise SetupError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object.")
    return content


def _import_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise SetupError(
            f'This needs {name}. In polymp\'s folder, run: pip install ".[hub]"'
        ) from error
