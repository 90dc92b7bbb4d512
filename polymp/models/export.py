"""Writing a Llama's weights as a Hugging Face folder."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from polymp.errors import SetupError
from polymp.interfaces.types import Array
from polymp.models.hub import COMPANION_FILES
from polymp.support import storage
from polymp.weight_files.safetensors_writer import write_one_by_one

# The layer types by name pattern, for converting a Llama's weights without building the model.
LAYER_KINDS = {"*_proj": "linear", "embed_tokens": "embedding"}


def export_llama(
    folder: Path,
    arrays: Iterable[tuple[str, Array]],
    count: int,
    config: Mapping[str, Any],
    original: Path | None,
    overwrite: bool,
) -> None:
    """Write a Llama's weights and config as a folder that transformers can load.

    The folder appears whole or not at all. Only one of the `count` arrays is in memory at a time.
    If `original`, the folder of the model that training started from, is given, the tokenizer's
    files are copied from there.
    """
    if folder.is_dir() and any(folder.iterdir()) and not (folder / "config.json").exists():
        raise SetupError(f"{folder} is a folder with other things in it. Choose another name.")
    left_out = "lm_head.weight" if config.get("tie_word_embeddings") else None
    weights = ((name, array) for name, array in arrays if name != left_out)
    is_empty = folder.is_dir() and not any(folder.iterdir())
    with storage.atomic_output(folder, overwrite or is_empty) as draft:
        draft.mkdir()
        dtype = write_one_by_one(draft / "model.safetensors", weights, count)[0]
        settings = {**config, "dtype": dtype, "torch_dtype": dtype}
        (draft / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        if original:
            _copy_companions(original, draft)


def _copy_companions(original: Path, folder: Path) -> None:
    for pattern in COMPANION_FILES:
        for file in filter(Path.is_file, original.glob(pattern)):
            copy = folder / file.relative_to(original)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
