"""Capturing a native model, and saving it for every backend."""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from polymp.distributed.mesh import current_mesh
from polymp.distributed.messages import failing_together
from polymp.errors import SetupError, printable
from polymp.interfaces.types import Module
from polymp.native import walking
from polymp.porting.calling import described, described_shape
from polymp.porting.folder import Capture, check_destination, write_folder
from polymp.porting.interpreter import getter
from polymp.porting.program import Signature, names_read
from polymp.registry import backend


@dataclass(frozen=True)
class PortReport:
    """What `save_model` checked, and the calls that the port covers. Print it to read it."""

    checked: list[str]
    """A sentence for each comparison with the original."""
    inputs: list[str]
    """Each argument, with its dtype and the sizes that are fixed."""
    conditions: list[str]
    """What else must hold for the inputs' sizes."""

    def __str__(self) -> str:
        sections = {"Checked": self.checked, "Inputs": self.inputs, "Conditions": self.conditions}
        lines = [
            line
            for title, items in sections.items()
            if items
            for line in (f"{title}:", *(f"  {printable(item)}" for item in items))
        ]
        return "\n".join(lines)


def save_model(
    model: Module,
    folder: str | os.PathLike[str],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
    progress: Callable[[str], None] | None = None,
) -> PortReport:
    """Capture a PyTorch model with its weights, so that `load_model` runs it on any backend.

    Before anything is written, the port's outputs and gradients are compared with the original's,
    in training and evaluation mode and at other sizes. The model itself is left as it was. With
    several ranks, each calls this and the first one writes.

    Args:
        model: A float32 model of the PyTorch backend.
        folder: Where to write the port, all of it or nothing.
        args: The positional arguments of an example call. Small tensors will do.
        kwargs: Its keyword arguments. The port takes only the example's arguments, and fixes those
            that are not tensors.
        overwrite: Replace a ported model that is in `folder`.
        progress: Called with a few words as each stage begins.

    Returns:
        A report of what was checked, and of the sizes that are fixed.

    Raises:
        SetupError: The backend is not PyTorch, `folder` exists or cannot be written, the model
            cannot be captured, or the port differs from it. The message names the layer.

    Example:
        >>> print(polymp.save_model(model, "ported", kwargs={"input_ids": ids}))  # doctest: +SKIP
    """
    if backend().spec.model_capture is None:
        raise SetupError(
            f"The {backend().name} backend cannot capture a model. Port it on PyTorch, with "
            "POLYMP_BACKEND=torch; then polymp.load_model reads the folder on any backend."
        )
    walking.check_module(model)
    walking.check_whole(model, "Port the model before making the Trainer.")
    while isinstance(model, backend().precision_wrapper):
        model = model.module
    if not isinstance(args, (tuple, list)) or not isinstance(kwargs, (Mapping, type(None))):
        raise SetupError(
            f"args is a {type(args).__name__} and kwargs a {type(kwargs).__name__}; they must be a "
            "tuple and a dict, as in args=(x,) or kwargs={'input_ids': ids}."
        )
    path, announce = Path(folder).expanduser(), progress or (lambda stage: None)
    capture_model, mesh = pkgutil.resolve_name(str(backend().spec.model_capture)), current_mesh()
    with failing_together(mesh.world_group):
        check_destination(path, overwrite)
        capture: Capture = capture_model(model, tuple(args), dict(kwargs or {}), announce)
    with failing_together(mesh.world_group):
        if mesh.rank == 0:
            announce(f"Writing {path}")
            write_folder(path, capture, overwrite)
    return report_of(capture.program.signature, capture.checked)


def report_of(signature: Signature, checked: list[str]) -> PortReport:
    inputs = [
        f"{name}: {each.dtype} {described_shape(each.shape)}" + ", optional" * each.optional
        for name, each in signature.inputs.items()
    ]
    inputs += [
        f"{key}: fixed at {getter(value)({})!r}"
        for key, value in signature.parameters.items()
        if not names_read(value)
    ]
    return PortReport(checked, inputs, [described(each) for each in signature.conditions])
