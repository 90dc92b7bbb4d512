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
from polymp.porting.calling import described_shape
from polymp.porting.capture.capturing import Progress, capture
from polymp.porting.capture.tracer import Tracer
from polymp.porting.folder import Capture, check_destination, write_folder
from polymp.porting.interpreter import getter
from polymp.porting.loading import SOURCE
from polymp.porting.program import Program, described, names_read
from polymp.porting.resaving import changes_of, resaved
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
    evaluation_only: bool = False,
    overwrite: bool = False,
    progress: Callable[[str], None] | None = None,
) -> PortReport:
    """Capture a PyTorch or Paddle model, so that `load_model` runs it on any backend.

    Before anything is written, the port's outputs and gradients are compared with the original's,
    in training and evaluation mode and at other sizes. The model itself is left as it was. With
    several ranks, each calls this and the first one writes.

    A port that `load_model` gave is saved with its present weights, on any backend. It needs no
    example.

    Args:
        model: A float32 model of the PyTorch or Paddle backend, or a loaded port.
        folder: Where to write the port, all of it or nothing.
        args: The positional arguments of an example call. Small tensors will do.
        kwargs: Its keyword arguments. The port takes only the example's arguments, and fixes those
            that are not tensors.
        evaluation_only: Leave training mode out, as for a model that only there branches on values.
        overwrite: Replace a ported model that is in `folder`.
        progress: Called with a few words as each stage begins.

    Returns:
        A report of what was checked, and of the sizes that are fixed.

    Raises:
        SetupError: The backend has no tracer, `folder` exists or cannot be written, the model
            cannot be captured, or the port differs from it. The message names the layer.

    Example:
        >>> print(polymp.save_model(model, "ported", kwargs={"input_ids": ids}))  # doctest: +SKIP
    """
    model = whole_module(model)
    if not isinstance(args, (tuple, list)) or not isinstance(kwargs, (Mapping, type(None))):
        raise SetupError(
            f"args is a {type(args).__name__} and kwargs a {type(kwargs).__name__}; they must be a "
            "tuple and a dict, as in args=(x,) or kwargs={'input_ids': ids}."
        )
    path, announce = Path(folder).expanduser(), progress or (lambda stage: None)
    with failing_together(current_mesh().world_group):
        check_destination(path, overwrite)
        opened = getattr(type(model), SOURCE, None)
        can_capture = bool(backend().spec.tracer and (args or kwargs))
        if opened and not (can_capture and changes_of(model, opened.program)):
            found = resaved(model, opened)
        else:
            found = captured(model, args, kwargs or {}, evaluation_only, announce)
    return written(found, path, overwrite, announce)


def whole_module(model: Module) -> Module:
    walking.check_module(model)
    walking.check_whole(
        model, "Port the model before making the Trainer, or port trainer.whole_model()."
    )
    while isinstance(model, backend().precision_wrapper):
        model = model.module
    return model


def tracer_class() -> type[Tracer]:
    if (where := backend().spec.tracer) is None:
        raise SetupError(
            f"The {backend().name} backend cannot capture a model. Build the model's source on "
            "PyTorch, give it these weights with polymp.load_weights, and check it against the "
            "original with `polymp compare`. Port that, with POLYMP_BACKEND=torch."
        )
    found: type[Tracer] = pkgutil.resolve_name(where)
    return found


def captured(
    model: Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    evaluation_only: bool,
    progress: Progress,
) -> Capture:
    tracer = tracer_class()(model, args, dict(kwargs))
    tracer.example.modes = (False,) if evaluation_only else (True, False)
    current_mesh()  # starts the runtime, whose random state a capture puts back
    return capture(tracer, progress)


def written(found: Capture, folder: Path, overwrite: bool, progress: Progress) -> PortReport:
    with failing_together(current_mesh().world_group):
        if current_mesh().rank == 0:
            progress(f"Writing {folder}")
            write_folder(folder, found, overwrite)
    return report_of(found.program, found.checked)


def report_of(program: Program, checked: list[str]) -> PortReport:
    signature = program.signature
    inputs = [
        f"{name}: {each.dtype} {described_shape(each.shape)}" + ", optional" * each.optional
        for name, each in signature.inputs.items()
    ]
    inputs += [
        f"{key}: fixed at {getter(value)({})!r}"
        for key, value in signature.parameters.items()
        if not names_read(value)
    ]
    conditions = [*map(described, signature.conditions), *program.inner_conditions]
    return PortReport(checked, inputs, conditions)
