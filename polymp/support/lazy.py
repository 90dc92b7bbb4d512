"""Lazy loading for packages whose classes derive from the framework's, and so bind a backend."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any


def attribute_loader(package: str) -> Callable[[str], Any]:
    """Return a module `__getattr__` that finds the names of `__all__` in the package's modules."""

    def load(name: str) -> Any:
        root = importlib.import_module(package)
        if name in root.__all__:
            for found in pkgutil.iter_modules(root.__path__):
                module = importlib.import_module(f"{package}.{found.name}")
                if hasattr(module, name):
                    setattr(root, name, getattr(module, name))
                    return getattr(module, name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return load
