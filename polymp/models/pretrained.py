"""Loading a Hugging Face checkpoint into a Llama."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

from polymp import ops
from polymp.distributed.mesh import current_mesh
from polymp.errors import SetupError
from polymp.interfaces.types import Module, Tensor
from polymp.lora.adapting import add_lora
from polymp.models.hub import ModelFiles
from polymp.models.llama import Llama, count_tokens, described, next_token_loss
from polymp.models.memory import Footprint
from polymp.models.ported import PortConfig, check_causal, logits_of
from polymp.native.deferring import is_deferring
from polymp.porting.building import build
from polymp.porting.folder import WEIGHTS, ModelFolder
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
    if isinstance(files.config, PortConfig):
        raise SetupError(
            f"{files.config.folder} is a ported model. Load it with polymp.load_model."
        )
    if current_mesh().device == "cpu" and not is_deferring():
        Footprint(tp=current_mesh().tp_size).check(files.config)
    with (
        current_mesh().random.without_initial_weights()
        if files.weights
        else contextlib.nullcontext()
    ):
        model = Llama(files.config)
    model.origin = files.source, files.settings
    model.companions, model.base = files.companions(), files.base
    if adapter := files.adapter:
        add_lora(model, adapter.rank, adapter.alpha, adapter.layers)
    if files.weights:
        load_file(model, files.open_weights())
    return model


def load_language_model(files: ModelFiles) -> Any:
    """Return a `Llama`, or a port that tells a checkpoint the same about itself."""
    if not isinstance(config := files.config, PortConfig):
        return load_llama(files)
    opened = ModelFolder(config.folder, with_weights=(config.folder / WEIGHTS).exists())
    model: Any = build(opened.program, opened.read)
    mask = opened.program.signature.inputs.get("attention_mask")
    model.needs_mask, model.companions = bool(mask and not mask.optional), files.companions()
    # On the class, which is this model's alone, so that a copy of the model has them too.
    type(model).checkpoint_info = lambda self: described(
        self, files.source, files.settings, files.base
    )
    type(model).checkpoint_files = lambda self: self.companions
    if adapter := files.adapter:
        add_lora(model, adapter.rank, adapter.alpha, adapter.layers)
    if files.weights and (adapter or files.weights != (config.folder / WEIGHTS,)):
        load_file(model, files.open_weights())
    elif files.weights:
        check_causal(model, config)
    return model


def loss_for(files: ModelFiles) -> Callable[..., Tensor]:
    return _loss_of_port if isinstance(files.config, PortConfig) else next_token_loss


def _loss_of_port(model: Module, batch: Mapping[str, Tensor]) -> Tensor:
    logits = ops.flatten(logits_of(model, batch["tokens"]), 0, 1)
    return ops.cross_entropy(logits, ops.flatten(batch["targets"]))


_loss_of_port.count_fn = count_tokens  # type: ignore[attr-defined]
