"""Looking at the Python stack, where a framework has no way to ask what it is doing."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame, then its caller's, and so on."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_called_from(*functions: Callable[..., Any]) -> bool:
    """Tell whether a call of one of these Python functions is on this thread's stack."""
    codes = {id(function.__code__) for function in functions}
    return any(id(frame.f_code) in codes for frame in outwards(sys._getframe(1)))


def module_of(frame: FrameType) -> str:
    """Return the name of the Python module whose code the frame runs."""
    return str(frame.f_globals.get("__name__"))


def on_return(frame: FrameType, callback: Callable[[], None]) -> Callable[[], bool]:
    """Call `callback` once a frame of this thread is gone, and return a test of whether it runs.

    A frame is gone as soon as it returns. One that raises lives as long as the traceback does.
    """
    token = CallWhenDropped(callback)
    frame.f_locals[f"polymp {id(token)}"] = token
    thread, address, code = threading.get_ident(), id(frame), frame.f_code

    def is_running() -> bool:
        stack = outwards(sys._current_frames().get(thread))
        return any(id(each) == address and each.f_code is code for each in stack)

    return is_running


class CallWhenDropped:
    """Calls a function once: when this object is called, or else when it is freed."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._once = weakref.finalize(self, callback)

    def __call__(self) -> None:
        self._once()
