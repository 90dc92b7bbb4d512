"""The Python values that a traced function may have read, and noticing that they change.

A trace keeps only tensor operators. Whatever else the code read, such as a layer's mode, a number
in its config or a global variable, is fixed in it.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import logging
import operator
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from polymp.interfaces.types import Module
from polymp.native import walking
from polymp.native.changes import WrappedCall
from polymp.registry import backend

PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, np.generic)
_LARGE = 10_000
"""A container with more items is taken for data: a new item counts, a change inside one not."""
_MISSING = object()


@dataclass(frozen=True)
class _Place:
    """Some of the state: a live view of its values, and the way to put back the present ones."""

    name: str
    values: Iterable[Any]
    restore: Callable[[], object]
    keys: Iterable[Any] = ()


class _Reading:
    """An iterable that calls a function each time, for values that have no live view."""

    def __init__(self, read: Callable[[], Iterable[Any]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read())


class PythonState:
    """A snapshot of the values that can be reached from a layer and some further objects.

    It follows attributes and containers. In the user's own code, though not in installed
    libraries, it also follows class attributes, closures and the globals that a function names.
    """

    def __init__(self, layer: Module, **others: object) -> None:
        self._places: list[_Place] = []
        self._seen: dict[int, object] = {}
        self.objects: list[object] = []
        """Those that were reached, but whose insides cannot be seen."""
        self._pending = deque({"self": layer, **others}.items())
        while self._pending:  # not by recursion, since objects may nest very deeply
            self._inspect(*self._pending.popleft())
        self._views = [place.values for place in self._places]
        self._by_place = [list(view) for view in self._views]
        self._values = list(itertools.chain.from_iterable(self._by_place))

    def is_current(self, any_tensors: bool = False) -> bool:
        """Whether all values are as they were. With `any_tensors`, one may replace another."""
        # Most are a layer's empty tables of hooks, which take longer to iterate than to skip.
        now = list(itertools.chain.from_iterable(filter(None, self._views)))
        if len(now) != len(self._values):
            return False
        if all(map(operator.is_, now, self._values)):
            return True
        replaced = itertools.compress(
            zip(now, self._values, strict=True), map(operator.is_not, now, self._values)
        )
        is_tensor = backend().tensors.is_tensor
        return all(
            _equal(a, b) or (any_tensors and is_tensor(a) and is_tensor(b)) for a, b in replaced
        )

    def undo_changes(self) -> list[str]:
        """Put back the values that have changed, and return their names."""
        changed = []
        for place, before in zip(self._places, self._by_place, strict=True):
            pairs = itertools.zip_longest(place.values, before, fillvalue=_MISSING)
            index = next((n for n, pair in enumerate(pairs) if not _equal(*pair)), None)
            if index is not None:
                key = next(itertools.islice(place.keys, index, None), "")
                changed.append(f"{place.name}.{key}".strip("."))
                place.restore()
        return changed

    def _visit(self, name: str, value: Any) -> None:
        if not isinstance(value, PLAIN_TYPES):
            self._pending.append((name, value))

    def _inspect(self, name: str, value: Any) -> None:
        if backend().tensors.is_tensor(value) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, backend().modules.base):
            self._visit_layer(name, value)
        elif isinstance(value, (dict, list, set, deque, tuple)):
            self._visit_container(name, value)
        elif isinstance(value, np.ndarray):
            if value.size <= _LARGE:
                restore = functools.partial(np.copyto, value, value.copy())
                self._places.append(_Place(name, _Reading(lambda: [value.tobytes()]), restore))
        elif isinstance(value, WrappedCall):
            self._visit(name, value.inner)
        elif isinstance(value, MethodType):
            self._visit(name, (value.__self__, value.__func__))
        elif isinstance(value, functools.partial):
            self._visit(name, (value.func, value.args, value.keywords))
        elif isinstance(value, (property, staticmethod, classmethod)):
            self._visit(name, value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif not (_is_polymps(type(value)) or isinstance(value, (ModuleType, logging.Logger))):
            self.objects.append(value)
            self._visit(name, getattr(value, "__dict__", None))
            if _is_users(type(value)):
                slots = inspect.getmembers(type(value), inspect.ismemberdescriptor)
                self._visit_attributes(name, value, [key for key, _ in slots if key[:2] != "__"])
            self._visit(name, type(value))

    def _visit_layer(self, name: str, layer: Module) -> None:
        for key, child in backend().modules.children(layer).items():
            self._visit(f"{name}.{key}", child)
        self._visit(name, vars(layer))
        self._visit(name, walking.real_parameter_table(layer))
        self._visit(name, type(layer))

    def _visit_container(self, name: str, container: Any) -> None:
        is_dict = isinstance(container, dict)
        if not isinstance(container, tuple):
            restore = functools.partial(_refill, container, (dict if is_dict else list)(container))
            values = container.values() if is_dict else container
            self._places.append(_Place(name, values, restore, container if is_dict else ()))
        if len(container) <= _LARGE:
            for key, item in list(container.items() if is_dict else enumerate(container)):
                self._visit(f"{name}.{key}", item)

    def _visit_class(self, kind: type) -> None:
        for base in filter(_is_users, kind.__mro__):
            names = [key for key in vars(base) if key == "__call__" or not key.startswith("__")]
            self._visit_attributes(base.__name__, base, names)

    def _visit_function(self, function: FunctionType) -> None:
        self._visit(function.__name__, getattr(function, "__wrapped__", None))
        if not _is_users(function):
            return
        code, cells = function.__code__, function.__closure__ or ()
        for name, cell in zip(code.co_freevars, cells, strict=True):
            self._visit_cell(name, cell)
        used, scope = list(_instructions(code)), function.__globals__
        names = sorted({each.argval for each in used if each.opname.endswith("_GLOBAL")})
        attributes = {each.argval for each in used if each.opname.endswith(("_ATTR", "_METHOD"))}
        before = {name: scope[name] for name in names if name in scope}
        restore = functools.partial(scope.update, before)
        self._places.append(_Place("", _Reading(lambda: map(scope.get, before)), restore, before))
        for name, value in before.items():
            if isinstance(value, ModuleType) and _is_users(value):  # as in `settings.RATE`
                self._visit_attributes(name, value, sorted(attributes & vars(value).keys()))
            self._visit(name, value)

    def _visit_cell(self, name: str, cell: CellType) -> None:
        try:
            value = cell.cell_contents
        except ValueError:  # the variable has no value yet
            return
        restore = functools.partial(setattr, cell, "cell_contents", value)
        self._places.append(_Place(name, _Reading(lambda: [cell.cell_contents]), restore))
        self._visit(name, value)

    def _visit_attributes(self, name: str, owner: object, keys: list[str]) -> None:
        def read() -> list[Any]:
            if isinstance(owner, type):  # getattr would bind a new method each time
                return list(map(vars(owner).get, keys))
            return [getattr(owner, key, None) for key in keys]

        before = dict(zip(keys, read(), strict=True))

        def restore() -> None:
            for key, value in before.items():
                setattr(owner, key, value)

        self._places.append(_Place(name, _Reading(read), restore, keys))
        for key, value in before.items():
            self._visit(f"{name}.{key}", value)


def _equal(first: Any, second: Any) -> bool:
    is_plain = isinstance(first, PLAIN_TYPES) and type(first) is type(second)
    return first is second or (is_plain and bool(first == second))


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, (dict, set)) else container.extend)(items)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of a function, and of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_polymps(thing: Any) -> bool:
    """polymp's own objects, such as a group or an FP8 record, change without changing a trace."""
    module = thing.__name__ if isinstance(thing, ModuleType) else str(thing.__module__)
    backend_package = backend().spec.implementation.partition(".")[0]
    return module.partition(".")[0] in ("polymp", backend_package)


def _is_users(thing: Any) -> bool:
    """Whether a function, class or module was defined outside Python and its installed packages."""
    if _is_polymps(thing):
        return False
    try:
        return not _is_installed(inspect.getfile(thing))
    except (TypeError, OSError):  # it is built in, or was typed into a notebook
        return getattr(thing, "__module__", None) == "__main__"


@functools.cache
def _is_installed(file: str) -> bool:
    """Whether the file is Python's own, or lies in a folder that pip installs into."""
    if file.startswith((sysconfig.get_path("stdlib"), "<frozen")):
        return True
    path, framework = Path(file), sys.modules[backend().spec.framework]
    # `pip install --target` gives that folder any name, but the framework lies in it.
    beside_framework = Path(str(framework.__file__)).parents[1]
    is_package = path.is_relative_to(beside_framework) and path.parent != beside_framework
    return is_package or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
