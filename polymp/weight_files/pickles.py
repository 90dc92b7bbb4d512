"""Reading and writing the frameworks' pickles without importing or running what they name."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from polymp.interfaces.types import Array
from polymp.support import listing


class Inert:
    """Stands in for whatever a pickle asks for that is not a tensor or a plain container."""

    def __init__(self, *_: object, **__: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...

    def __setitem__(self, key: object, value: object) -> None: ...

    def __call__(self, *_: object) -> Inert:
        return self

    def extend(self, items: object) -> None: ...


class UnreadableTensor(Inert):
    """Stands in for a tensor of a kind that has no NumPy array."""


class Deferred:
    """A stand-in for a tensor, whose state the unpickler sets after making it."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def array(self) -> Array:
        raise NotImplementedError


class _Dictionary(dict[Any, Any]):
    """A stand-in for OrderedDict, which drops the attributes that a state dict carries."""

    def __setstate__(self, state: object) -> None: ...


class _Dtype(Deferred):
    def __init__(self, code: str, *_: object) -> None:
        self._code = code

    def resolved(self) -> np.dtype[Any]:
        return np.dtype(self._code).newbyteorder(self.state[1])


class _NumpyArray(Deferred):
    """A stand-in for NumPy's array, which would build objects from addresses in the file."""

    def array(self) -> Array:
        *_, shape, dtype, is_fortran, data = self.state
        if dtype.resolved().kind not in "biufc":
            return np.empty(0, object)
        return _from_buffer(data, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(data: bytes, dtype: _Dtype, shape: Any, order: Any, *_: object) -> Array:
    array = np.frombuffer(data, dtype.resolved()).reshape(shape, order=order)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


_PLAIN: dict[str, Any] = {
    "collections.OrderedDict": _Dictionary,
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
    # Protocol 2 spells the data of an empty array as a call of `bytes`.
    **dict.fromkeys(("__builtin__.bytes", "builtins.bytes"), lambda: b""),
    "numpy.dtype": _Dtype,
    "numpy.ndarray": Inert,
    **{f"numpy.{core}.multiarray._reconstruct": _NumpyArray for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray.scalar": Inert for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": _from_buffer for core in ("core", "_core")},
}


def load(
    file: IO[bytes],
    known: Mapping[str, Any] | None = None,
    persistent: Callable[[Any], Any] | None = None,
) -> Any:
    """Unpickle a file with stand-ins for everything that it names, and warn of unknown names.

    `known` maps further dotted names to their stand-ins, and `persistent` resolves persistent ids.
    """
    stand_ins, ignored = {**_PLAIN, **(known or {})}, set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in stand_ins:
                ignored.add(f"{module}.{name}")
            return stand_ins.get(f"{module}.{name}", Inert)

        def persistent_load(self, key: Any) -> Any:
            return persistent(key) if persistent else Inert()

    content = Unpickler(file).load()
    if ignored:
        names = listing.abridged(sorted(ignored), 5)
        warnings.warn(f"The file names code ({names}), which was not run.", stacklevel=1)
    return content


def resolved(content: Any) -> Any:
    """Replace each `Deferred` tensor in nested dicts and tuples with its array."""
    if isinstance(content, Deferred) and not isinstance(content, _Dtype):
        return content.array()
    if isinstance(content, dict):
        return {key: resolved(value) for key, value in content.items()}
    return tuple(map(resolved, content)) if isinstance(content, tuple) else content


@dataclass(frozen=True)
class Named:
    """A class or a function to pickle by its dotted name."""

    name: str


@dataclass(frozen=True)
class Call:
    """A call that the framework's unpickler will make."""

    function: Named
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Instance:
    """An object that the framework's unpickler will create and then give `state`."""

    kind: Named
    state: Any


@dataclass(frozen=True)
class Persistent:
    """A persistent id, through which a pickle refers to data that is stored outside it."""

    key: Any


def dumps(value: Any) -> bytes:
    """Pickle a value that may hold the records above, whose names `pickle.dumps` would import."""
    return pickle.PROTO + b"\x02" + _opcodes(value) + pickle.STOP


def _opcodes(value: Any) -> bytes:
    match value:
        case Named(name):
            module, _, attribute = name.rpartition(".")
            return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()
        case Call(function, arguments):
            return _opcodes(function) + _opcodes(arguments) + pickle.REDUCE
        case Instance(kind, state):
            created = _opcodes(kind) + pickle.EMPTY_TUPLE + pickle.NEWOBJ
            return created + _opcodes(state) + pickle.BUILD
        case Persistent(key):
            return _opcodes(key) + pickle.BINPERSID
        case tuple():
            return pickle.MARK + b"".join(map(_opcodes, value)) + pickle.TUPLE
        case dict():
            items = b"".join(_opcodes(key) + _opcodes(item) for key, item in value.items())
            return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    return pickle.dumps(value, 2)[2:-1]
