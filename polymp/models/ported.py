"""A ported causal language model, in the place of polymp's own Llama."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from polymp import ops
from polymp.errors import SetupError
from polymp.interfaces.types import Module, Tensor
from polymp.native.arrays import tensor, to_numpy
from polymp.native.patching import evaluating
from polymp.porting.folder import ModelFolder
from polymp.porting.program import TensorInfo
from polymp.registry import backend


@dataclass(frozen=True)
class PortConfig:
    """What the commands ask of a `LlamaConfig`, for a port."""

    folder: Path
    """The port's, or a run's copy of all but its weights."""
    vocab_size: int
    parameter_count: int

    @staticmethod
    def read(folder: Path, settings: Mapping[str, Any]) -> PortConfig:
        program = ModelFolder(folder, with_weights=False).program
        needed = {name for name, each in program.signature.inputs.items() if not each.optional}
        vocabulary = settings.get("vocab_size")
        if needed - {"attention_mask"} != {"input_ids"} or not isinstance(vocabulary, int):
            raise SetupError(
                f"{folder} is a port, but not of a causal language model of transformers. Load it "
                "with polymp.load_model, and train it with polymp.Trainer."
            )
        infos = (each for each in program.tensors.values() if isinstance(each, TensorInfo))
        return PortConfig(folder, vocabulary, sum(math.prod(each.shape) for each in infos))

    def check_tensor_parallel(self, ranks: int) -> None:
        if ranks > 1:
            raise SetupError(
                "A ported model has no plan for --tp or --pp. Use --zero 3, or split it with "
                "polymp.parallelize in a script."
            )

    check_pipeline = check_tensor_parallel


def logits_of(model: Module, ids: Tensor) -> Tensor:
    mask = {"attention_mask": ops.ones(ids.shape, "int64")} if model.needs_mask else {}  # type: ignore[attr-defined]
    logits: Tensor = model(input_ids=ids, **mask).logits
    return logits


def check_causal(model: Module, config: PortConfig) -> None:
    """Refuse a model that could read the token which it is to predict."""
    ids = tensor(np.array([[1, 2, 3, 4], [1, 2, 3, 0]]) % config.vocab_size)
    with evaluating(model), backend().autograd.no_grad():
        try:
            logits = to_numpy(logits_of(model, ids))
        except AttributeError:
            logits = np.zeros(())
    size = np.abs(logits).max()
    if logits.shape[:-1] != (2, 4) or np.abs(logits[0, :3] - logits[1, :3]).max() > 1e-4 * size:
        raise SetupError(
            f"{config.folder} is no causal language model: it does not give each position logits "
            "from the tokens up to there alone. Train it with polymp.Trainer."
        )
