"""Looking at the Python stack, where a framework has no way to ask what it is doing."""

from __future__ import annotations

import sys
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
