"""Whether this thread is inside a compiled program, where Python runs only to be traced."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator


class _State(threading.local):
    is_tracing = False


_state = _State()


def is_tracing() -> bool:
    return _state.is_tracing


@contextlib.contextmanager
def marked() -> Iterator[None]:
    """Around the whole call of a program, since its backward pass is traced after the function."""
    before, _state.is_tracing = _state.is_tracing, True
    try:
        yield
    finally:
        _state.is_tracing = before
