"""Running the user's model without leaving a trace on it."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def restored(model: torch.nn.Module) -> Iterator[None]:
    """Afterwards, put back the layers' modes, attributes and hooks, the buffers and random state.

    Gradients need no care, since nothing here accumulates any.
    """
    attributes = [vars(layer) for layer in model.modules()]
    # A layer's hooks and buffers lie in dicts of their own, which a forward pass may fill.
    tables = [each for held in attributes for each in held.values() if isinstance(each, dict)]
    contents = [(table, dict(table)) for table in attributes + tables]
    buffers = [(buffer, buffer.detach().clone()) for buffer in model.buffers()]
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    cards = {x.device for x in model.parameters() if x.is_cuda}
    try:
        with torch.random.fork_rng(cards):
            yield
    finally:
        for table, before in contents:
            if table.keys() != before.keys() or any(table[k] is not before[k] for k in before):
                table.clear()
                table.update(before)
        for buffer, values in buffers:
            buffer.data = buffer.data.copy_(values) if buffer.shape == values.shape else values
        for parameter, flag in flags:
            parameter.requires_grad_(flag)
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
