"""Loading a Hugging Face checkpoint into a Llama."""

from __future__ import annotations

import contextlib
import os

from polymp.distributed.mesh import current_mesh
from polymp.models.hub import ModelFiles
from polymp.models.llama import Llama
from polymp.models.memory import Footprint
from polymp.porting.files import joined
from polymp.porting.load import load_file


def load_llama(source: str | os.PathLike[str] | ModelFiles) -> Llama:
    """A Llama with fp32 weights, from a folder or a hub id. Each rank reads only its slices.

    A folder with only a `config.json`, or the name "tiny", gives fresh weights.
    """
    files = source if isinstance(source, ModelFiles) else ModelFiles.find(source)
    if current_mesh().device == "cpu":
        Footprint(tp=current_mesh().tp_size).check(files.config)
    with (
        current_mesh().random.without_initial_weights()
        if files.weights
        else contextlib.nullcontext()
    ):
        model = Llama(files.config)
    model.origin = files.source, files.settings
    if files.weights:
        load_file(model, joined(str(files.weights[0].parent), list(files.weights)))
    return model
