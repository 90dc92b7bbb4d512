"""Lets an operator have its elementwise work compiled, while a trainer compiles."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

from polymp.interfaces.compiler import TensorFunction
from polymp.interfaces.types import Tensor

Fuser: TypeAlias = Callable[[TensorFunction, Sequence[Tensor], dict[str, Any]], Sequence[Tensor]]
"""Gives `function(*tensors, **constants)` for any number of rows. It cannot communicate or draw."""

_fuser: ContextVar[Fuser | None] = ContextVar("polymp_fuser", default=None)


def active_fuser() -> Fuser | None:
    return _fuser.get()


def is_inside_compiled_layer() -> bool:
    """There, elementwise work is fused anyway, and copying weights side by side is free."""
    return _fuser.get() is unfused


def unfused(
    function: TensorFunction, tensors: Sequence[Tensor], constants: dict[str, Any]
) -> Sequence[Tensor]:
    """The `Fuser` that just calls the function."""
    return function(*tensors, **constants)


@contextlib.contextmanager
def fusing_with(fuser: Fuser | None) -> Iterator[None]:
    token = _fuser.set(fuser)
    try:
        yield
    finally:
        _fuser.reset(token)
