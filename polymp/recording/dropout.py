"""Turning dropout off, since no two frameworks draw the same masks."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from polymp.distributed.mesh import current_mesh
from polymp.interfaces.types import Module
from polymp.native import walking

_LAYER = re.compile(r"Dropout|DropPath|StochasticDepth")
_RATE = re.compile(r"p|.*drop.*")


@contextlib.contextmanager
def without_dropout(model: Module) -> Iterator[None]:
    """Zeroes the rates that layers keep. A constant passed to a native function is out of reach."""
    rates = [
        (layer, name, value)
        for layer in walking.distinct_layers(model)
        for name, value in vars(layer).items()
        if isinstance(value, float) and _RATE.fullmatch(name)
        and (name != "p" or _LAYER.search(type(layer).__name__))
    ]  # fmt: skip
    random = current_mesh().random
    before, random.drops = random.drops, False
    for layer, name, _ in rates:
        vars(layer)[name] = 0.0
    try:
        yield
    finally:
        random.drops = before
        for layer, name, value in rates:
            vars(layer)[name] = value
