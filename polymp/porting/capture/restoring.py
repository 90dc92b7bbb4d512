"""Running the user's model without leaving a trace on it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from polymp.interfaces.types import Module
from polymp.native import walking
from polymp.native.saved_buffers import SavedBuffers
from polymp.native.snapshot import Snapshot
from polymp.registry import backend


@contextlib.contextmanager
def restored(model: Module, training: bool) -> Iterator[None]:
    """Put the model in a mode. Afterwards its layers and the random state are as they were.

    Gradients need no care, since nothing here accumulates any.
    """
    layers, autograd = walking.distinct_layers(model), backend().autograd
    python, buffers = Snapshot(False, layers=list(map(vars, layers))), SavedBuffers(layers)
    flags = [(each, autograd.requires_grad(each)) for each in walking.distinct_parameters(model)]
    random_state = backend().runtime.random_state()
    try:
        model.train() if training else model.eval()
        yield
    finally:
        python.undo_changes()
        buffers.restore()
        backend().runtime.set_random_state(random_state)
        for parameter, flag in flags:
            autograd.set_requires_grad(parameter, flag)


@contextlib.contextmanager
def widened(model: Module) -> Iterator[None]:
    """Give the model's float32 tensors float64 for a while."""
    tensors = backend().tensors
    held = (slot.tensor for slot in walking.distinct(walking.slots(model)))
    narrow = [
        (x, tensors.full([], 0, "float32", tensors.device(x)))
        for x in held
        if tensors.dtype(x) == "float32"
    ]
    for tensor, values in narrow:
        tensors.set_storage_(values, tensor)
    try:
        for tensor, values in narrow:
            tensors.set_storage_(tensor, tensors.cast(values, "float64"))
        yield
    finally:
        for tensor, values in narrow:
            tensors.set_storage_(tensor, values)
