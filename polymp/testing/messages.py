"""What a test and a backend's worker send each other. Their Pythons and NumPys may differ."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
import io
import os
import pickle
import site
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from polymp.errors import SetupError
from polymp.interfaces.types import Array

MODES = "training", "evaluation"
Weights = dict[str, Array]
"""A module's parameters and persistent buffers, by their neutral names and in that layout."""


@dataclass(frozen=True)
class Case:
    build: Callable[[], Any]
    inputs: tuple[Array, ...]
    precision: str
    weights: dict[str, Weights] | None = None
    """Those to load before each mode. The reference keeps its own."""


@dataclass(frozen=True)
class Run:
    """A forward and a backward pass in one mode."""

    trace: bytes
    weights: Weights
    """Before the pass."""
    outputs: list[Array]
    gradients: dict[int, Array]
    """Of the floating inputs, by their position."""


@dataclass(frozen=True)
class Report:
    runs: dict[str, Run]
    """By mode."""
    sources: dict[str, str]
    """The file and line of each layer's `forward`."""


def is_installed(path: str) -> bool:
    """Whether a path lies in this Python's own library or packages."""
    standard = os.path.dirname(os.__file__)
    homes = standard, site.getusersitepackages(), *site.getsitepackages()
    return f"{path}/".startswith(tuple(f"{home}/" for home in homes))


@contextlib.contextmanager
def file_in_memory(content: bytes = b"") -> Iterator[Path]:
    """A path for a trace. On a busy disk, a temporary file takes longer than a small case."""
    with open(os.memfd_create("trace"), "wb") as file:
        file.write(content)
        file.flush()
        yield Path(f"/proc/self/fd/{file.fileno()}")


def dumps(message: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=4).dump(message)  # NumPy 1 cannot read NumPy 2's arrays in protocol 5
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """Names a function or a class by its file too, since a test file is often not importable."""

    def reducer_override(self, value: Any) -> Any:
        if not (inspect.isfunction(value) or inspect.isclass(value)) or value is _find:
            return NotImplemented
        if "<" in value.__qualname__:
            raise SetupError(
                f"{value.__qualname__} cannot be found from another process. Use a function at the "
                "top level of a module or of the test file, or a functools.partial of one."
            )
        path = getattr(sys.modules.get(value.__module__), "__file__", None)
        if not path or is_installed(os.path.abspath(path)):
            return NotImplemented  # each environment has its own copy of what is installed
        return _find, (value.__module__, os.path.abspath(path), value.__qualname__)


def _find(module: str, path: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), _module(module, path))


@functools.cache
def _module(name: str, path: str) -> ModuleType:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    # Two folders may each have a test file of this name, but a package is the same anywhere.
    if spec and name != "__main__" and (spec.origin == path or spec.parent):
        return importlib.import_module(name)
    name = f"{name}_{len(sys.modules)}" if spec or name in sys.modules else name
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
