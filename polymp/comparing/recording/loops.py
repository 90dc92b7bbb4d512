"""Recording a hand-written training loop."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from polymp.checkpoint import placement
from polymp.comparing.recording import optimizers
from polymp.comparing.recording.recorder import (
    DETAILED_STEPS,
    Destination,
    Recorder,
    Sketches,
    requested,
)
from polymp.distributed.mesh import current_mesh
from polymp.distributed.messages import all_gather_json, failing_together
from polymp.errors import SetupError, check_integer
from polymp.interfaces.types import Module, Tensor
from polymp.native import walking
from polymp.native.arrays import to_numpy
from polymp.native.patching import Patches
from polymp.numerics.keyed_dropout import KeyedDropout
from polymp.registry import backend
from polymp.support.tree import tree_leaves
from polymp.weights import entries


class Recording:
    """What `polymp.record` gives."""

    def __init__(self, model: Module, precision: str, recorder: Recorder | None) -> None:
        self._model, self._recorder, self._precision = model, recorder, precision
        self._optimizers = optimizers.LoopOptimizers()
        self._steps, self._stepped_in_training_mode = 0, False
        self._rows = {True: 0, False: 0}
        """Those of this step's passes so far on all data ranks, by whether they train."""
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
        if self._stepped_in_training_mode and not self._model.training:
            self._flush()  # the loop goes on to train in evaluation mode
        if self._pending:
            raise SetupError(
                "step() was called, but the recorded model has run no training forward."
            )
        mesh = current_mesh()
        recorder.step.add_data(_arrays(data), recorder.is_detailed)
        self._add(recorder, backend().autograd.grad, gradient_factor=1)
        losses = all_gather_json(float(to_numpy(loss).mean()), mesh.dp_group)
        self._pending = float(np.mean(losses)), 1 / (loss_scale * mesh.dp_size)
        self._steps, self._stepped_in_training_mode = self._steps + 1, self._model.training
        self._rows = {True: 0, False: 0}
        self._optimizers.watch()

    def _patch(self, patches: Patches) -> None:
        patches.wrap(self._model, self._run_model)

    def _run_model(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        recorder, given = self._recorder, _arrays((args, kwargs))
        assert recorder is not None
        has_left_training = self._stepped_in_training_mode and not self._model.training
        is_recording = backend().autograd.is_recording()
        if is_recording and not has_left_training:
            self._flush()
            with self._keyed(recorder, given, trains=True):
                if not recorder.is_detailed:
                    return forward(*args, **kwargs)
                with recorder.step.activations.forward(root=False):
                    return recorder.step.activations.run("", forward, *args, **kwargs)
        seen, draws = recorder.evaluation, recorder.keyed.other_draws
        seen.activations.clear()  # of a call that raised
        seen.add_data(given)
        with (
            self._keyed(recorder, given, trains=False),
            seen.activations.forward(False, recorder.is_detailed_evaluation(self._steps)),
        ):
            result = seen.activations.run("", forward, *args, **kwargs)
        setting = {**self._setting(seen), "draws": recorder.keyed.other_draws > draws}
        recorder.keyed.other_draws = draws
        recorder.write_evaluation(self._steps, setting, alone=True)
        return result

    def _keyed(
        self, recorder: Recorder, given: list[Any], trains: bool
    ) -> contextlib.AbstractContextManager[None]:
        """The model's first argument has the rows. Each pass has an equal share on every rank."""
        if not recorder.has_dropout:
            return contextlib.nullcontext()
        mesh, count = current_mesh(), next((x.shape[0] for x in given if x.ndim), 0) or 1
        first = self._rows[trains] + mesh.dp_rank * count
        self._rows[trains] += mesh.dp_size * count
        keys = recorder.keyed.keys(self._steps + trains, range(first, first + count), trains)
        return recorder.keyed.forward(keys)

    def _setting(self, seen: Sketches) -> dict[str, Any]:
        return {"engine": "hand-written", "precision": seen.activations.autocast or self._precision}

    def _flush(self) -> None:
        if self._pending and (recorder := self._recorder):
            self._add(recorder, lambda weight: weight)
            names = entries.by_tensor(entries.describe(self._model))
            settings = optimizers.by_name(self._optimizers.collect(names), names)
            setting = self._setting(recorder.step)
            recorder.write(recorder.records, setting, *self._pending, optimizer=settings)
            recorder.keyed.forget_calls()
        self._pending = None

    def _add(
        self,
        recorder: Recorder,
        read: Callable[[Tensor], Tensor | None],
        gradient_factor: float | None = None,
    ) -> None:
        mesh = current_mesh()
        if mesh.dp_rank or (gradient_factor and not recorder.is_detailed):
            return
        for entry, *_ in entries.by_tensor(entries.describe(self._model)).values():
            value = read(entry.slot.tensor)
            if value is not None and (entry.slot.split or mesh.tp_rank == 0):
                boxes = placement.to_boxes(entry, value.shape, 0, to_numpy(value).reshape(-1))
                recorder.step.add_boxes(entry, boxes, gradient_factor, not recorder.records)


def _arrays(tree: Any) -> list[Any]:
    is_tensor = backend().tensors.is_tensor
    return [x for x in tree_leaves(tree) if is_tensor(x) or isinstance(x, np.ndarray)]


@contextlib.contextmanager
def record(
    model: Module,
    path: str | os.PathLike[str] | None = None,
    *,
    steps: int = DETAILED_STEPS,
    dropout: bool = True,
    overwrite: bool = False,
) -> Iterator[Recording]:
    """Record a hand-written loop for `polymp compare`. A `Trainer` needs none of this.

    A call of the model without gradients, or after `eval()`, is recorded as an evaluation.

    Args:
        model: The model, or its `PrecisionWrapper`.
        path: The trace file. `polymp record` and `polymp compare` give their own, with their own
            settings. Without any, nothing is recorded.
        steps: How many steps are recorded in full; later ones keep no activations or gradients.
        dropout: False turns dropout off. Otherwise its masks are the same on every backend.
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
    recorder = Recorder(model, mesh, destination, KeyedDropout()) if destination else None
    recording = Recording(model, precision, recorder)
    with contextlib.ExitStack() as stack:
        if recorder:
            stack.enter_context(Patches(model, *[recorder.keyed.patch] * recorder.has_dropout))
            stack.enter_context(recorder.dropout_patches)
            stack.callback(recording._optimizers.collect, ())
            stack.enter_context(Patches(model, recording._patch))
        yield recording
        recording._flush()
