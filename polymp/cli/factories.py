"""Calling a function of the user's that a command line names as FILE.py:FUNCTION."""

from __future__ import annotations

import sys
import types
from pathlib import Path
from typing import Any

from polymp.errors import SetupError

_MODULE = "polymp_user_file"  # the file's own name may be taken, as by a user's `random.py`


def call(factory: str, setting: str) -> Any:
    """Run the file, call the function, and return its result. `setting` is for the error."""
    path, _, name = factory.rpartition(":")
    if not Path(path).is_file():
        problem = f"{path} does not exist" if path else "it must be FILE.py:FUNCTION"
        raise SetupError(f"{setting} is {factory!r}; {problem}.")
    sys.path.insert(0, str(Path(path).resolve().parent))
    # The module stays registered, since tracing and `inspect` look its classes up there.
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = path
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    if not callable(function := getattr(module, name, None)):
        raise SetupError(f"{path} defines no function {name!r}.")
    return function()
