"""The files of a Hugging Face model, in a folder or on the hub."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from polymp.errors import SetupError, import_extra
from polymp.interfaces.types import Array
from polymp.models.config import LlamaConfig
from polymp.porting import hub
from polymp.porting.files import weight_files
from polymp.support.storage import read_json

# What a model needs beside its config and weights, and an export therefore carries over.
COMPANION_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
    "generation_config.json",
)  # fmt: skip
_WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
_UNSUPPORTED_WEIGHT_FILES = ("*.gguf", "*.h5", "*.msgpack", "*.onnx")
_MAX_CONFIG_BYTES = 2**20


@dataclass(frozen=True)
class ModelFiles:
    """Where a Llama's config, weights and tokenizer are, found without loading a framework."""

    config: LlamaConfig
    weights: tuple[Path, ...] = ()
    """The safetensors files. Without any, the model starts from random weights."""
    tokenizer: Path | None = None
    """The `tokenizer.json`. Without one, tokens are UTF-8 bytes."""
    source: str | None = None
    """The folder's absolute path or the hub id; None for "tiny"."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The whole `config.json`, with the keys that `config` does not have."""

    @staticmethod
    def find(source: str | os.PathLike[str], with_weights: bool = True) -> ModelFiles:
        """Locate and check the files of "tiny", a folder or a hub id, downloading if needed."""
        if source == "tiny":
            return ModelFiles(LlamaConfig.tiny())
        folder, is_local = model_folder(source, with_weights), Path(source).expanduser().is_dir()
        settings = read_json(folder / "config.json", _MAX_CONFIG_BYTES)
        config = LlamaConfig.from_dict(settings)
        weights = tuple(weight_files(folder)) if with_weights else ()
        if (
            with_weights
            and not weights
            and (not is_local or any(any(folder.glob(each)) for each in _UNSUPPORTED_WEIGHT_FILES))
        ):
            raise SetupError(f"{source} has no safetensors weights.")
        tokenizer = folder / "tokenizer.json"
        if not tokenizer.exists() and any(folder.glob("tokenizer*")):
            raise SetupError(
                f"{source} has a tokenizer, but not as the tokenizer.json polymp reads."
            )
        where = str(folder.resolve() if is_local else source)
        return ModelFiles(
            config, weights, tokenizer if tokenizer.exists() else None, where, settings
        )

    def encoder(self) -> Callable[[str], Array]:
        """Return a function from a text to its token ids, which adds no special tokens."""
        if self.tokenizer is None:
            return lambda text: np.frombuffer(text.encode(), np.uint8)
        tokenizer = _read_tokenizer(self.tokenizer)
        return lambda text: np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int64)


def _read_tokenizer(path: Path) -> Any:
    reader = import_extra("tokenizers", "hub").Tokenizer
    # The file may ask for padding or truncation, which would silently cut a long text.
    settings = {**read_json(path), "padding": None, "truncation": None}
    try:
        tokenizer = reader.from_str(json.dumps(settings))
        # The tokenizers library has `compile` from its version 1.0 on.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # the library raises nothing more specific
        raise SetupError(f"Cannot read {path}: {error}") from error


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
        name, ["config.json", *COMPANION_FILES, *(_WEIGHT_FILES if with_weights else ())]
    )
