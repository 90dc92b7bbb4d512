"""Writing a Llama's weights as a Hugging Face folder."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from polymp.interfaces.types import Array
from polymp.porting.folder import COMPANIONS
from polymp.support import storage
from polymp.weight_files.safetensors_writer import write_one_by_one

# The layer types by name pattern, for converting a Llama's weights without building the model.
LAYER_KINDS = {"*_proj": "linear", "embed_tokens": "embedding"}


def export_hub_folder(
    folder: Path,
    arrays: Iterable[tuple[str, Array]],
    count: int,
    config: Mapping[str, Any],
    companions: Mapping[str, bytes],
    overwrite: bool,
) -> None:
    """Write a model's weights, config and tokenizer as a folder that transformers can load.

    The folder appears whole or not at all. Only one of the `count` arrays is in memory at a time.
    """
    left_out = "lm_head.weight" if config.get("tie_word_embeddings") else None
    weights = ((name, array) for name, array in arrays if name != left_out)
    own = "model.safetensors", *COMPANIONS
    with storage.atomic_output(folder, overwrite, own) as draft:
        draft.mkdir()
        dtype = write_one_by_one(draft / "model.safetensors", weights, count)[0]
        settings = {**config, "dtype": dtype, "torch_dtype": dtype}
        (draft / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        storage.write_files(draft, companions)
