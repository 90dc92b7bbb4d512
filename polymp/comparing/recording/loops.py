"""Recording a hand-written training loop."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from polymp.checkpoint import placement
from polymp.comparing.recording.recorder import DETAILED_STEPS, Destination, Recorder, requested
from polymp.distributed.mesh import current_mesh
from polymp.distributed.messages import all_gather_json, failing_together
from polymp.errors import SetupError, check_integer
from polymp.interfaces.types import Module, Tensor
from polymp.native import walking
from polymp.native.arrays import to_numpy
from polymp.native.patching import Patches
from polymp.registry import backend
from polymp.support.tree import tree_leaves
from polymp.weights import entries


class Recording:
    """What `polymp.record` gives."""

    def __init__(self, model: Module, precision: str, recorder: Recorder | None) -> None:
        self._model, self._recorder = model, recorder
        self._setting = {"engine": "hand-written", "precision": precision}
        self._pending: tuple[float, float] | None = (np.nan, 1.0)
        """The last step's loss and gradient factor, until its update can be seen."""

    def step(self, loss: Tensor | float, data: Any = None, *, loss_scale: float = 1.0) -> None:
        """Record a step. Every rank calls it, between the backward pass and the update.

        Args:
            loss: This rank's loss.
            data: This rank's batch: arrays or tensors, in any containers.
            loss_scale: The scale of the backward pass. The gradients must be unscaled already.
        """
        if (recorder := self._recorder) is None:
            return
        if self._pending:
            raise SetupError(
                "step() was called, but the recorded model has run no training forward."
            )
        mesh, is_tensor = current_mesh(), backend().tensors.is_tensor
        recorder.add_data(
            [x for x in tree_leaves(data) if is_tensor(x) or isinstance(x, np.ndarray)]
        )
        self._add(recorder, backend().autograd.grad, gradient_factor=1)
        losses = all_gather_json(float(to_numpy(loss).mean()), mesh.dp_group)
        self._pending = float(np.mean(losses)), 1 / (loss_scale * mesh.dp_size)

    def _patch(self, patches: Patches) -> None:
        patches.wrap(self._model, self._run_model)

    def _run_model(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._recorder is None or not backend().autograd.is_recording():
            return forward(*args, **kwargs)
        self._flush()
        if not self._recorder.is_detailed:
            return forward(*args, **kwargs)
        with self._recorder.activations.forward(root=False):
            return self._recorder.activations.run("", forward, *args, **kwargs)

    def _flush(self) -> None:
        if self._pending and (recorder := self._recorder):
            self._add(recorder, lambda weight: weight)
            recorder.write(recorder.records, self._setting, *self._pending)
        self._pending = None

    def _add(
        self,
        recorder: Recorder,
        read: Callable[[Tensor], Tensor | None],
        gradient_factor: float | None = None,
    ) -> None:
        mesh = current_mesh()
        if mesh.dp_rank or not recorder.is_detailed:
            return
        for entry, *_ in entries.by_tensor(entries.describe(self._model)).values():
            value = read(entry.slot.tensor)
            if value is not None and (entry.slot.split or mesh.tp_rank == 0):
                boxes = placement.to_boxes(entry, value.shape, 0, to_numpy(value).reshape(-1))
                recorder.add_boxes(entry, boxes, gradient_factor)


@contextlib.contextmanager
def record(
    model: Module,
    path: str | os.PathLike[str] | None = None,
    *,
    steps: int = DETAILED_STEPS,
    dropout: bool = False,
    overwrite: bool = False,
) -> Iterator[Recording]:
    """Record a hand-written loop for `polymp compare`. A `Trainer` needs none of this.

    Args:
        model: The model, or its `PrecisionWrapper`.
        path: The trace file. `polymp record` and `polymp compare` give their own, with their own
            settings. Without any, nothing is recorded.
        steps: How many steps are recorded in full; later ones keep the loss and the data's hash.
        dropout: Keep dropout on, with masks that are the same on every backend.
        overwrite: Replace a file at `path`.

    Raises:
        SetupError: `path` exists, or `step` is called without a training forward before it.

    Example:
        >>> model, x = nn.Linear(2, 1), ops.ones([4, 2])
        >>> with polymp.record(model, "trace.jsonl") as recording:
        ...     loss = ops.mean(model(x))
        ...     loss.backward()
        ...     recording.step(loss, x)  # and then the optimizer's step
    """
    walking.check_module(model)
    check_integer("steps", steps)
    precision, mesh, destination = "fp32", current_mesh(), requested()
    given: object = model
    if isinstance(given, backend().precision_wrapper):
        model, precision = given.module, given.precision
    if destination is None and path is not None:
        with failing_together(mesh.world_group):
            if Path(path).exists() and not overwrite:
                raise SetupError(f"{path} exists. Choose another name, or pass overwrite=True.")
        destination = Destination(Path(path), steps, dropout)
    recorder = Recorder(model, mesh, destination) if destination else None
    recording = Recording(model, precision, recorder)
    with contextlib.ExitStack() as stack:
        if recorder:
            stack.enter_context(recorder.dropout_context())
            stack.enter_context(Patches(model, recording._patch))
        yield recording
        recording._flush()
