"""Running the user's model without leaving a trace on it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from polymp.native.saved_buffers import SavedBuffers
from polymp.native.snapshot import Snapshot


@contextlib.contextmanager
def restored(model: torch.nn.Module) -> Iterator[None]:
    """Afterwards, put back the layers' modes, attributes and hooks, the buffers and random state.

    Gradients need no care, since nothing here accumulates any.
    """
    layers = list(model.modules())
    python, buffers = Snapshot(False, layers=list(map(vars, layers))), SavedBuffers(layers)
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        with torch.random.fork_rng({x.device for x in model.parameters() if x.is_cuda}):
            yield
    finally:
        python.undo_changes()
        buffers.restore()
        for parameter, flag in flags:
            parameter.requires_grad_(flag)
