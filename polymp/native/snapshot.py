"""A snapshot of Python values, by which to notice that they change, and to put them back.

A trace keeps only tensor operators. Whatever else the code read, such as a layer's mode, a number
in its config or a global variable, is fixed in it. So each trace is guarded by a snapshot.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import itertools
import logging
import operator
import os
import pickle
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polymp.interfaces.types import Tensor
from polymp.native import walking
from polymp.native.patching import WrappedCall
from polymp.registry import backend

PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, np.generic)
_LARGE = 10_000
"""A container with more items is taken for data: a new item counts, a change inside one not."""
_MISSING = object()
# What Python or the framework calls, though no code names it.
_IMPLIED = ("forward", "__call__", "__getattr__", "__getattribute__", "__getitem__", "__iter__")
_HOMES_OF_THE_OUTSIDE = ("time", "datetime", "pathlib", "io", "_io", "socket", "subprocess")
_HOMES_OF_PLAIN_CLASSES = ("builtins", "types", "argparse", "abc", "typing")

_Reader: TypeAlias = Callable[[list[str]], Iterable[Any]]


class Change(NamedTuple):
    name: str
    old: Any
    new: Any

    @property
    def is_of_tensors(self) -> bool:
        """Whether tensors have only taken the places of others."""
        return _equal(self.old, self.new, lambda _: True)


@dataclass(frozen=True)
class _Place:
    """Some of the state: a live view of its values, and the way to save and to load them."""

    name: str
    values: Iterable[Any]
    save: Callable[[], Any]
    load: Callable[[Any], object]
    keys: Iterable[Any] = ()


class _Reading:
    """An iterable that calls a function each time, for values that have no live view."""

    def __init__(self, read: Callable[[], Iterable[Any]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read())


class Snapshot:
    """The values that can be reached from some objects, and the host's random generators.

    It follows containers and attributes. With `follows_code` it also follows layers, closures, and
    the globals, attributes, methods and environment variables that a function names. It does not
    read the code of Python, NumPy, polymp or the framework. Of a tensor it keeps the identity.
    """

    def __init__(
        self, follows_code: bool = True, ignored: Iterable[object] = (), /, **roots: object
    ) -> None:
        self.names = set(_IMPLIED)
        """The attributes that the code names."""
        self.tensors: list[tuple[str, Tensor]] = []
        self._follows_code, self._seen = follows_code, {id(each): each for each in ignored}
        self._places: list[_Place] = []
        self._generators = list(filter(None, map(_generator, (random, np.random))))
        self._namespaces: dict[int, tuple[str, Any, set[str]]] = {}
        """The classes, modules and objects that count by name, each with the names still left."""
        self._globals: set[tuple[int, str]] = set()
        self._outside: list[str] = []
        self._pending = deque(roots.items())
        while self._pending:  # not by recursion, since objects may nest very deeply
            self._inspect(*self._pending.popleft())
            if not self._pending:
                self._visit_namespaces()
        self._views = [place.values for place in self._places]
        self._by_place = [list(view) for view in self._views]
        self._values = list(itertools.chain.from_iterable(self._by_place))
        self._saved = self._save()

    def ways_outside(self) -> list[str]:
        """The names by which the code reaches files, clocks and the like, which it cannot watch."""
        parts = ((name, *name.rpartition(".")) for name in self._outside)
        return sorted({name for name, owner, _, key in parts if not owner or key in self.names})

    def is_current(self, is_input: Callable[[Tensor], bool] = lambda _: False) -> bool:
        """Whether all values are as they were. Any tensor may replace one that `is_input`."""
        # Most are a layer's empty tables of hooks, which take longer to iterate than to skip.
        now = list(itertools.chain.from_iterable(filter(None, self._views)))
        if len(now) != len(self._values):
            return False
        pairs = zip(self._values, now, strict=True)
        return all(
            _equal(old, new, is_input)
            for old, new in itertools.compress(pairs, map(operator.is_not, self._values, now))
        )

    def undo_changes(self) -> list[Change]:
        """Put back the values and the generators that have changed, and list them."""
        changes = []
        for place, before, saved in zip(self._places, self._by_place, self._saved, strict=False):
            columns = itertools.zip_longest(place.keys, before, place.values, fillvalue=_MISSING)
            found = [
                Change(
                    place.name if key is _MISSING else f"{place.name}.{key}".strip("."), old, new
                )
                for key, old, new in columns
                if not _equal(old, new)
            ]
            if found:
                place.load(saved)
            changes += found
        for place, saved in zip(self._generators, self._saved[len(self._places) :], strict=True):
            if pickle.dumps(now := place.save()) != pickle.dumps(saved):
                changes.append(Change(place.name, saved, now))
                place.load(saved)
        return changes

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Give everything its earlier value, and afterwards its present one again."""
        present = self._save()
        try:
            self._load(self._saved)
            yield
        finally:
            self._load(present)

    def _save(self) -> list[Any]:
        return [place.save() for place in (*self._places, *self._generators)]

    def _load(self, saved: list[Any]) -> None:
        for place, state in zip((*self._places, *self._generators), saved, strict=True):
            place.load(state)

    def _visit(self, name: str, value: Any) -> None:
        if not isinstance(value, PLAIN_TYPES):
            self._pending.append((name, value))

    def _inspect(self, name: str, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, (dict, list, set, deque, tuple)):
            self._visit_container(name, value)
        elif backend().tensors.is_tensor(value):
            self.tensors.append((name, value))
        elif isinstance(value, np.ndarray):
            if value.size <= _LARGE and value.flags.writeable:
                load = functools.partial(np.copyto, value)
                self._places.append(
                    _Place(name, _Reading(lambda: [value.tobytes()]), value.copy, load)
                )
        elif generator := _generator(value):
            self._generators.append(generator)
        elif self._follows_code:
            self._visit_code(name, value)
        elif not (callable(value) or isinstance(value, ModuleType) or _is_opaque(value)):
            self._visit(name, getattr(value, "__dict__", None))

    def _visit_container(self, name: str, container: Any) -> None:
        is_dict = isinstance(container, dict)
        if not isinstance(container, tuple):
            save = functools.partial(_contents, container)
            load = functools.partial(_refill, container)
            views = _views(container) if is_dict else (container, ())
            self._places.append(_Place(name, views[0], save, load, views[1]))
        if 0 < len(container) <= _LARGE:
            for key, item in list(dict.items(container) if is_dict else enumerate(container)):
                self._visit(f"{name}.{key}", item)

    def _visit_code(self, name: str, value: Any) -> None:
        if _home(value) in _HOMES_OF_THE_OUTSIDE:
            self._outside.append(name)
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
        elif isinstance(value, ModuleType):
            if _is_followed(value.__name__):
                self._add_namespace(name, value, vars(value))
        elif isinstance(value, type):
            for base in filter(lambda base: _is_followed(base.__module__), value.__mro__):
                self._add_namespace(base.__name__, base, vars(base))
        else:
            self._visit_object(name, value)

    def _visit_object(self, name: str, value: Any) -> None:
        kind = type(value)
        self._visit(name, kind)
        if isinstance(value, backend().modules.base):
            for key, child in backend().modules.children(value).items():
                self._visit(f"{name}.{key}", child)
            self._visit(name, vars(value))
            self._visit(name, walking.real_parameter_table(value))
        elif _is_opaque(value):
            self._add_namespace(name, value, getattr(kind, "seen_by_traces", ()))
        elif all(
            _is_followed(base.__module__) or base.__module__ in _HOMES_OF_PLAIN_CLASSES
            for base in kind.__mro__
        ):
            slots = (key for key, _ in inspect.getmembers(kind, inspect.ismemberdescriptor))
            own = [*getattr(value, "__dict__", ()), *(key for key in slots if key[:2] != "__")]
            self._add_namespace(name, value, own)
        else:  # any attribute may be read by code that is not followed
            self._visit(name, getattr(value, "__dict__", None))

    def _visit_function(self, function: FunctionType) -> None:
        self._visit(function.__name__, getattr(function, "__wrapped__", None))
        if not _is_followed(function.__globals__.get("__name__")):
            return
        code, scope = function.__code__, function.__globals__
        self._visit(function.__name__, (function.__defaults__, function.__kwdefaults__))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        read = functools.partial(_cell, cells)
        self._watch("", [*cells], lambda keys: map(read, keys), functools.partial(_set_cell, cells))
        variables, attributes = _names_in(code)
        self.names |= attributes
        new = [key for key in variables if (id(scope), key) not in self._globals]
        self._globals.update((id(scope), key) for key in new)
        self._watch("", new, _reader(scope), functools.partial(_set_item, scope))
        if {"environ", "getenv"} & {*variables, *attributes}:
            words = attributes | {x for x in map(scope.get, variables) if isinstance(x, str)}
            keys, write = (
                sorted(filter(str.isidentifier, words)),
                functools.partial(_set_item, os.environ),
            )
            self._watch("os.environ", keys, _reader(os.environ), write)
        else:
            self._outside += {"open", "os"}.intersection(variables)

    def _add_namespace(self, name: str, owner: object, keys: Iterable[str]) -> None:
        self._namespaces.setdefault(id(owner), (name, owner, set(keys)))

    def _visit_namespaces(self) -> None:
        for name, owner, left in self._namespaces.values():
            if named := left & self.names:
                left -= named
                # `getattr` would bind a class's method anew each time.
                table, write = getattr(owner, "__dict__", {}), functools.partial(setattr, owner)
                self._watch(name, sorted(named & table.keys()), _reader(table), write)
                read = functools.partial(_attributes, owner)
                self._watch(name, sorted(named - table.keys()), read, write)

    def _watch(
        self, name: str, keys: list[str], read: _Reader, write: Callable[[str, Any], object]
    ) -> None:
        if not keys:
            return
        view = _Reading(functools.partial(read, keys))

        def load(values: list[Any]) -> None:
            for key, now, value in zip(keys, list(view), values, strict=True):
                if not _equal(now, value):
                    write(key, value)

        for key, value in zip(keys, view, strict=True):
            self._visit(f"{name}.{key}".strip("."), value)
        self._places.append(_Place(name, view, functools.partial(list, view), load, keys))


def _generator(source: Any) -> _Place | None:
    name = "a random generator of Python's or NumPy's"
    if source is random or type(source) is random.Random:
        return _Place(name, (), source.getstate, source.setstate)
    if source is np.random or isinstance(source, np.random.RandomState):
        return _Place(name, (), source.get_state, source.set_state)
    if isinstance(source, np.random.Generator):
        bits = source.bit_generator
        return _Place(name, (), lambda: bits.state, functools.partial(setattr, bits, "state"))
    return None


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[list[str], set[str]]:
    """The globals and the attributes that a function names, also in strings and inner functions."""
    used = list(dis.get_instructions(code))
    variables = {each.argval for each in used if each.opname.endswith("_GLOBAL")}
    attributes = {
        each.argval for each in used if each.opcode in dis.hasname and "GLOBAL" not in each.opname
    }
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            variables.update(_names_in(constant)[0])
            attributes.update(_names_in(constant)[1])
        for each in constant if isinstance(constant, tuple) else [constant]:
            if isinstance(each, str):
                attributes.add(each)
    return sorted(variables), {name for name in attributes if not name.startswith("__")}


def _home(value: object) -> str:
    """The package of a module, a class, a function or an object's class."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    owner = value if isinstance(value, (type, FunctionType, BuiltinFunctionType)) else type(value)
    return str(owner.__module__).partition(".")[0]


def _is_followed(module: object) -> bool:
    package = str(module).partition(".")[0]
    is_known = package in sys.stdlib_module_names or package in ("numpy", backend().spec.framework)
    return not (is_known or _is_polymps(module))


def _is_polymps(module: object) -> bool:
    package = str(module).partition(".")[0]
    is_a_test = str(module).startswith("polymp.conformance.")  # which stands for a user's code
    return package in ("polymp", backend().spec.implementation.partition(".")[0]) and not is_a_test


def _is_opaque(value: object) -> bool:
    """A logger, or a group or an FP8 record of polymp's, changes without changing a trace."""
    return isinstance(value, logging.Logger) or _is_polymps(type(value).__module__)


def _equal(old: Any, new: Any, is_input: Callable[[Tensor], bool] = lambda _: False) -> bool:
    if old is new:
        return True
    if backend().tensors.is_tensor(old):
        return backend().tensors.is_tensor(new) and is_input(old)
    if type(old) is not type(new):
        return False
    if type(old) in (list, tuple) and len(old) == len(new):
        return all(_equal(a, b, is_input) for a, b in zip(old, new, strict=True))
    return isinstance(old, PLAIN_TYPES) and bool(old == new)


def _reader(table: Mapping[str, Any]) -> _Reader:
    return lambda keys: map(table.get, keys, itertools.repeat(_MISSING))


def _attributes(owner: object, keys: list[str]) -> list[Any]:
    return [getattr(owner, key, None) for key in keys]


def _cell(cells: dict[str, CellType], key: str) -> Any:
    try:
        return cells[key].cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _set_cell(cells: dict[str, CellType], key: str, value: Any) -> None:
    cells[key].cell_contents = value


def _set_item(scope: MutableMapping[str, Any], key: str, value: Any) -> None:
    if value is _MISSING:
        scope.pop(key, None)
    else:
        scope[key] = value


def _views(table: dict[Any, Any]) -> tuple[Iterable[Any], Iterable[Any]]:
    """A dict's values and keys. The methods of a subclass might load its items."""
    kind: Any = OrderedDict if isinstance(table, OrderedDict) else dict
    return kind.values(table), kind.keys(table)


def _contents(container: Any) -> list[Any]:
    """A container's items, or a dict's values followed by its keys."""
    return [*itertools.chain(*_views(container))] if isinstance(container, dict) else [*container]


def _refill(container: Any, items: list[Any]) -> None:
    now = _contents(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for value, key in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
