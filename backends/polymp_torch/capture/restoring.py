"""Running the user's model without leaving a trace on it."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from polymp.native import walking


@contextlib.contextmanager
def restored(model: torch.nn.Module) -> Iterator[None]:
    """Afterwards, put back the layers' modes and attributes, the buffers and the random state.

    Gradients need no care, since nothing here accumulates any.
    """
    attributes = [(vars(layer), dict(vars(layer))) for layer in model.modules()]
    buffers = [(s, s.tensor, s.tensor.detach().clone()) for s in walking.slots(model, False)]
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    cards = {x.device for x in model.parameters() if x.is_cuda}
    try:
        with torch.random.fork_rng(cards):
            yield
    finally:
        for live, before in attributes:
            live.clear()
            live.update(before)
        for slot, buffer, values in buffers:
            slot.table[slot.key] = buffer
            buffer.data = buffer.data.copy_(values) if buffer.shape == values.shape else values
        for parameter, flag in flags:
            parameter.requires_grad_(flag)
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
