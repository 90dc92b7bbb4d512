"""Proving, before the first step, that a plan of `parallelize` leaves the model's results alone.

A plan is right only if the code between a column layer and the next row layer treats the features
of each rank by themselves. With every column's output gathered, the same shards compute what the
whole model would, so that needs no whole weights.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from polymp import nn
from polymp.distributed.messages import all_gather_json
from polymp.engine.batches import GlobalBatch
from polymp.engine.contract import Engine
from polymp.engine.job import Job
from polymp.errors import CollectiveError, SetupError
from polymp.interfaces.types import Array, Module, Tensor
from polymp.native import walking
from polymp.native.arrays import to_numpy
from polymp.native.patching import Patches, evaluating
from polymp.native.saved_buffers import SavedBuffers
from polymp.native.snapshot import Snapshot
from polymp.numerics.policy import upcast
from polymp.parallel.parallelize import is_planned, undivided

_SAMPLE_SIZE = 4096
_ADVICE = (
    "Between a column layer and the next row layer each rank has only its own features, so that "
    'code must not mix them or fix their number. Use "column_halves" or "column_thirds" for a '
    'packed weight, or else "column_gather" and "row_split".'
)

_Samples = list[tuple[str, Array]]


class _NotTheLastStage(BaseException):
    """Leaves `loss_fn`, whose rest may need the last stage's weights."""


def check_split(job: Job, engine: Engine, batch: GlobalBatch) -> None:
    """Refuse a model whose row layers get other inputs than they would whole. It is collective."""
    if not any(map(is_planned, walking.distinct_layers(job.model))):
        return
    run = functools.partial(_samples, job, engine, batch)
    try:
        with undivided(job.model):
            expected = run()
    except Exception as error:
        if job.mesh.pp_size > 1 or isinstance(error, CollectiveError):  # others are waiting
            raise
        return  # the code was written for shards, or the step will report its own fault
    try:
        found = run()
    except CollectiveError:
        raise
    except Exception as error:
        raise SetupError(f"The model runs whole, but not split: {error}\n{_ADVICE}") from error
    tolerance = 3e-2 if job.casting.policy.is_half else 1e-3
    differing = all_gather_json(_first_difference(found, expected, tolerance), job.mesh.world_group)
    if name := next(filter(None, differing), None):
        is_random = _first_difference(found, run(), tolerance)
        if not any(all_gather_json(is_random, job.mesh.world_group)):
            raise SetupError(f"Splitting the model changes {name}. {_ADVICE}")


def _samples(job: Job, engine: Engine, batch: GlobalBatch) -> _Samples:
    """Some of this rank's features of each row layer's input, and the loss."""
    samples: _Samples = []

    def note(name: str, layer: Any, forward: Callable[..., Any], /, x: Tensor) -> Any:
        values = to_numpy(upcast(x))
        if layer.split_input:
            values = np.array_split(values, layer.group.size, -1)[layer.group.rank]
        stride = values.size // _SAMPLE_SIZE | 1
        samples.append((f"the input of {name}", values.ravel()[::stride].copy()))
        return forward(x)

    def watch(patches: Patches) -> None:
        for name, layer in walking.walk(job.model):
            if isinstance(layer, nn.RowParallelLinear):
                patches.wrap(layer, functools.partial(note, name, layer))

    def end_early(patches: Patches) -> None:
        if job.mesh.pp_rank < job.mesh.pp_size - 1:
            patches.wrap(job.model, _leave_after)

    def compute(model: Module, rows: Any) -> None:
        with contextlib.suppress(_NotTheLastStage), Patches(model, end_early):
            samples.append(("the loss", to_numpy(job.compute(rows)["loss"])))

    with _undoing(job), evaluating(job.model), Patches(job.model, watch):
        engine.predict(compute, batch)
    return samples


def _leave_after(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> NoReturn:
    forward(*args, **kwargs)
    raise _NotTheLastStage


@contextlib.contextmanager
def _undoing(job: Job) -> Iterator[None]:
    """Undo what a pass changes: Python's values, the buffers and the random streams."""
    snapshot = Snapshot(model=job.model, loss_fn=job.loss_fn)
    buffers = SavedBuffers(walking.distinct_layers(job.model))
    try:
        with job.mesh.random.rewound(job.mesh.random.snapshot()):
            yield
    finally:
        buffers.restore()
        snapshot.undo_changes()


def _first_difference(found: _Samples, expected: _Samples, tolerance: float) -> str | None:
    for (name, ours), (_, theirs) in zip(found, expected, strict=False):
        if ours.shape != theirs.shape or (
            np.linalg.norm(ours - theirs) > tolerance * np.linalg.norm(theirs)
        ):
            return name
    return None
