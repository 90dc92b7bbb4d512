"""Loading a Hugging Face checkpoint into a Llama."""

from __future__ import annotations

import contextlib
import os

from polymp.distributed.mesh import current_mesh
from polymp.lora.adapting import add_lora
from polymp.models.hub import ModelFiles, companions_in
from polymp.models.llama import Llama
from polymp.models.memory import Footprint
from polymp.native.deferring import is_deferring
from polymp.weight_files.load import load_file


def load_llama(source: str | os.PathLike[str] | ModelFiles) -> Llama:
    """Build a Llama with float32 weights from a Hugging Face folder, a hub id or a run.

    Under tensor parallel, each rank reads only its own shards of the weights.

    Args:
        source: A folder with a `config.json` and safetensors weights, a run's folder or one of its
            checkpoints, or a hub id such as "HuggingFaceTB/SmolLM2-135M", which may end in
            "@REVISION". Mistral, Qwen2 and Qwen3 load too. A folder with only the config, or the
            name "tiny", gives a model with fresh random weights. A peft folder or a run of
            `--lora` gives the base model with that adapter.

    Raises:
        SetupError: The model cannot be found or read, it uses a feature that is not implemented,
            the tensor ranks cannot share it equally, or it cannot fit in this machine's memory.

    Example:
        >>> from polymp.models import load_llama
        >>> model = load_llama("tiny")
        >>> tuple(model(polymp.tensor([list(b"Hello")])).shape)
        (1, 5, 256)
    """
    files = source if isinstance(source, ModelFiles) else ModelFiles.find(source)
    if current_mesh().device == "cpu" and not is_deferring():
        Footprint(tp=current_mesh().tp_size).check(files.config)
    with (
        current_mesh().random.without_initial_weights()
        if files.weights
        else contextlib.nullcontext()
    ):
        model = Llama(files.config)
    model.origin = files.source, files.settings
    model.companions, model.base = companions_in(files.folder), files.base
    if adapter := files.adapter:
        add_lora(model, adapter.rank, adapter.alpha, adapter.layers)
    if files.weights:
        load_file(model, files.open_weights())
    return model
