"""Catching Python that compiled code would run only once, while it is traced."""

from __future__ import annotations

import contextlib
import functools
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from polymp.engine.compiling.python_state import PythonState
from polymp.interfaces.compiler import NotCompilable
from polymp.support.listing import abridged


@contextlib.contextmanager
def forbidding_side_effects(state: PythonState) -> Iterator[None]:
    """Raise `NotCompilable` if the block changes the state, or draws random numbers on the host.

    Both are undone first, so that the eager call which follows is the only one that counts.
    """
    generators = filter(None, map(_state_accessors, [random, np.random, *state.objects]))
    saved = [(read, write, read()) for read, write in generators]
    yield
    drawn = [
        (write, old) for read, write, old in saved if pickle.dumps(read()) != pickle.dumps(old)
    ]
    for write, old in drawn:
        write(old)
    changed = state.undo_changes()
    if drawn:
        raise NotCompilable("it draws random numbers from Python or NumPy")
    if changed:
        raise NotCompilable(f"it changes {abridged(changed, 3)}")


def _state_accessors(source: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """The functions that read and write a random generator's state; None for anything else."""
    if source is random or type(source) is random.Random:
        return source.getstate, source.setstate
    if source is np.random or isinstance(source, np.random.RandomState):
        return source.get_state, source.set_state
    if isinstance(source, np.random.Generator):
        bits = source.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    return None
