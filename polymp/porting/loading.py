"""Loading a ported model on any backend."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from polymp.interfaces.types import Module
from polymp.porting.building import build, fill
from polymp.porting.folder import ModelFolder
from polymp.porting.sample import check_sample

SOURCE = "ported_from"
"""The attribute in which a loaded port has its `ModelFolder`."""


def load_model(
    folder: str | os.PathLike[str],
    *,
    check: bool = False,
    model_class: Callable[[], Module] | None = None,
) -> Module:
    """Load a model that `save_model` or `polymp port` wrote, on any backend.

    It needs neither the original's framework nor its library, and runs no code from the folder.

    Args:
        folder: The ported model's folder.
        check: Also run the folder's sample, and compare the outputs with the original's.
        model_class: Fill a model that this makes, such as the class that `polymp port --python`
            wrote. It must have the folder's layers and tensors, and may have more.

    Returns:
        A module of the backend in use, on the mesh's device and in the mode that it was saved in.
        It has the original's layer and parameter names, and is called like the original. A result
        that was a dict or a dataclass has its keys as items and as attributes.

    Raises:
        SetupError: The folder is missing, damaged, or of a newer format, or it does not fit
            `model_class`. A call of the model raises it for arguments or sizes that the port does
            not cover.
        PolympError: `check` found other outputs than the original's.

    Example:
        >>> model = polymp.load_model("ported", check=True)  # doctest: +SKIP
        >>> model(input_ids=ids, labels=ids).loss.backward()  # doctest: +SKIP
    """
    opened = ModelFolder(Path(folder).expanduser())
    if model_class is None:
        model = build(opened.program, opened.read)
        setattr(type(model), SOURCE, opened)  # the class is this model's alone
    else:
        model = fill(model_class(), opened.program, opened.read)
    if check:
        check_sample(model, opened.program.signature, opened.sample())
    return model
