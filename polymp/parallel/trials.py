"""Running a model for a comparison alone, in evaluation mode and without leaving a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polymp.distributed.mesh import current_mesh
from polymp.interfaces.types import Array, Module
from polymp.native import walking
from polymp.native.arrays import is_floating, to_numpy
from polymp.native.patching import evaluating
from polymp.native.saved_buffers import SavedBuffers
from polymp.native.snapshot import Snapshot
from polymp.numerics.policy import active_policy, upcast
from polymp.registry import backend
from polymp.support.tree import tree_leaves

_SAMPLE_SIZE = 4096


class Sample(NamedTuple):
    """Some elements of a tensor, and the relative error that their precision explains."""

    name: str
    shape: tuple[int, ...]
    values: Array
    tolerance: float


Samples: TypeAlias = list[Sample]


def sampled(name: str, tree: Any) -> Samples:
    """A sample of each dense floating tensor in `tree`."""
    tensors, policy, samples = backend().tensors, active_policy(), []
    for each in filter(tensors.is_dense, filter(is_floating, tree_leaves(tree))):
        flat = backend().kernels.reshape(each, [-1])
        values = to_numpy(upcast(flat[:: flat.shape[0] // _SAMPLE_SIZE | 1])).copy()
        is_half = (policy and policy.is_half) or "16" in tensors.dtype(each)
        samples.append(Sample(name, tuple(each.shape), values, 3e-2 if is_half else 1e-3))
    return samples


def first_difference(found: Samples, expected: Samples) -> str | None:
    coarsest = max((each.tolerance for each in expected), default=0.0)
    for ours, theirs in zip(found, expected, strict=False):
        if ours.shape != theirs.shape or (
            np.linalg.norm(ours.values - theirs.values) > coarsest * np.linalg.norm(theirs.values)
        ):
            return ours.name
    return None


@contextlib.contextmanager
def trial(model: Module, *others: object) -> Iterator[None]:
    """Undo what passes change: the buffers, the random streams, and Python's values.

    Those are the values that the model or `others`, such as a loss function, can reach.
    """
    snapshot, random = Snapshot(model=model, others=others), current_mesh().random
    buffers = SavedBuffers(walking.distinct_layers(model))
    try:
        with random.rewound(random.snapshot()), evaluating(model), backend().autograd.no_grad():
            yield
    finally:
        buffers.restore()
        snapshot.undo_changes()
