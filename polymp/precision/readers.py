"""Telling from the code that reads a weight whether a rounded copy of it will do.

A copy cannot stand in for a weight that is to be changed: a moving average's small steps would be
lost to rounding. No framework says what a tensor is read for, but the names in the code do.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType

from polymp.registry import backend
from polymp.support.frames import module_of, outwards

# Code that has one of these, or an in-place operator such as `mul_`, needs the parameter itself.
_TELLING_NAMES = frozenset({
    "data", "set_value", "assign", "setattr", "max_norm", "_max_norm", "materialize",  # to write
    "grad", "sparse", "_sparse", "Parameter",  # for its gradient or its class
    "view_as_complex", "as_complex",  # since bf16 has no complex dtype
})  # fmt: skip
_POLYMP_LAYERS = ("polymp.nn.", "polymp.ops.", "polymp.models.", "polymp.precision.", "polymp_")


@dataclass(frozen=True, eq=False)
class Reader:
    """What is known of a function that reads weights."""

    code: CodeType
    is_known: bool
    """Whether it is a layer of the framework's or of polymp's, and so hides no write."""
    needs_parameters: bool
    assigned: frozenset[str] = frozenset()
    """The attributes that it assigns. The result of `self.weight -= step` must be a parameter."""
    only_fetches: bool = False
    """Whether it gets the weight for its caller, as `__getattr__` does."""


_readers: dict[int, Reader] = {}


def find_reader(frame: FrameType | None) -> Reader:
    """Describe the function that reads a weight, given the frame that looks it up in its table."""
    for each in outwards(frame):
        if not (reader := _readers.get(id(each.f_code))):
            reader = _readers[id(each.f_code)] = _describe(each)
        if not reader.only_fetches:
            return reader
    return Reader(find_reader.__code__, is_known=True, needs_parameters=False)  # no Python reads it


def _describe(frame: FrameType) -> Reader:
    code, module = frame.f_code, module_of(frame)
    if code.co_name in ("__getitem__", "__getattr__"):
        return Reader(code, is_known=True, needs_parameters=False, only_fetches=True)
    if module.startswith(_POLYMP_LAYERS):
        return Reader(code, is_known=True, needs_parameters=False)
    if _is_frameworks(module):
        needs = _has_telling_name(code)
        return Reader(code, True, needs, only_fetches=not needs and code.co_name != "forward")
    needs = any(map(_has_telling_name, (code, *_helpers(frame))))
    assigned = [each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"]
    return Reader(code, False, needs, frozenset(assigned))


def _has_telling_name(code: CodeType) -> bool:
    keywords = [name for each in code.co_consts if isinstance(each, tuple) for name in each]
    return any(
        name in _TELLING_NAMES or (name.endswith("_") and not name.endswith("__"))
        for name in (*code.co_names, *keywords)
        if isinstance(name, str)
    )


def _helpers(frame: FrameType) -> Iterator[CodeType]:
    """The functions and own methods that the code names, to which it may pass a weight."""
    code, variables = frame.f_code, frame.f_locals
    named = [variables.get(name) for name in code.co_freevars]
    for name in code.co_names:
        named += frame.f_globals.get(name), getattr(type(variables.get("self")), name, None)
    for each in named:
        if isinstance(each, FunctionType) and not _is_frameworks(str(each.__module__)):
            yield getattr(inspect.unwrap(each), "__code__", each.__code__)


def _is_frameworks(module: str) -> bool:
    return module.partition(".")[0] == backend().spec.framework
