"""Letting a backend put its framework's kernel in the place of a composed operator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from polymp.registry import backend

_Function = TypeVar("_Function", bound=Callable[..., Any])

NAMES: set[str] = set()
"""The keys that `Kernels.replacements` may have."""


def replaceable(composed: _Function) -> _Function:
    """Try `Kernels.replacements` first, under the function's name less any leading underscore."""
    name, signature = composed.__name__.lstrip("_"), inspect.signature(composed)
    NAMES.add(name)

    @functools.wraps(composed)
    def operator(*args: Any, **kwargs: Any) -> Any:
        if kernel := backend().kernels.replacements.get(name):
            if kwargs:  # the framework has other names for the operands
                bound = signature.bind(*args, **kwargs)
                args, kwargs = bound.args, bound.kwargs
            if (result := kernel(*args, **kwargs)) is not None:
                return result
        return composed(*args, **kwargs)

    return cast(_Function, operator)
