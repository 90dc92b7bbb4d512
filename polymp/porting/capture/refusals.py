"""Saying why a model cannot be ported, and where in its code."""

from __future__ import annotations

import inspect
import linecache
import os
import pickle
import random
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.types import Module
from polymp.registry import backend

MODES = {False: "evaluation", True: "training"}
ON_VALUES = (
    "Sizes and branches may not depend on a tensor's values. Compute every case and choose with "
    "`where`, or multiply by a mask instead of indexing with it."
)
NO_OPERATOR = "Write these with other operators, or port the layers around them one by one."


class NotPortable(Exception):
    """Raised by a rule for a use of an operator that it cannot translate."""

    def __init__(self, what: str, way_out: str = NO_OPERATOR) -> None:
        super().__init__(what)
        self.what, self.way_out = what, way_out


@dataclass(frozen=True)
class Problem:
    what: str
    way_out: str
    layer: str
    line: str


def refusal(problems: Iterable[Problem]) -> SetupError:
    """One error for all problems, each with the first place where it occurs."""
    by_way_out: dict[str, dict[str, Problem]] = {}
    for problem in problems:
        by_way_out.setdefault(problem.way_out, {}).setdefault(problem.what, problem)
    lines = ["The model cannot be ported."]
    for way_out, found in by_way_out.items():
        lines += [f"  {p.what}, in {p.layer}{p.line and ', at '}{p.line}" for p in found.values()]
        lines.append(way_out)
    return SetupError("\n".join(lines))


class HostGenerators:
    """Watches Python's and NumPy's generators while a model is traced."""

    def __init__(self) -> None:
        self._state = self._read()

    def check(self, layer: str) -> None:
        if self._read() != self._state:
            way_out = "A port would repeat one draw for ever. Draw with the framework's rand."
            raise refusal([Problem("A random number from Python or NumPy", way_out, layer, "")])

    @staticmethod
    def _read() -> object:
        return random.getstate(), pickle.dumps(np.random.get_state())  # noqa: NPY002


def layer_label(name: str, layer: object) -> str:
    return f"{name or 'the model'} ({type(layer).__name__})"


def line_of_error(error: BaseException) -> str:
    frames = reversed([*traceback.walk_tb(error.__traceback__)])
    return users_line((frame.f_code.co_filename, line) for frame, line in frames)


def users_line(places: Iterable[tuple[str, int]]) -> str:
    """Describe the first of these files and lines that is the model's own, if any is."""
    for file, line in places:
        if not is_library(file):
            return f"{file}:{line}: `{linecache.getline(file, line).strip()}`"
    return ""


def is_library(file: str) -> bool:
    """Whether a file is the framework's or polymp's, and not the model's."""
    packages = "polymp", backend().spec.framework, type(backend()).__module__
    folders = (os.path.dirname(str(sys.modules[name].__file__)) + os.sep for name in packages)
    return file.startswith((*folders, "<frozen")) or file.endswith("contextlib.py")


def first_line(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:300].rstrip('.')}"


def line_of_definition(layer: Module) -> str:
    kind: Any = type(layer)
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    if code is None or is_library(code.co_filename):
        return ""
    return f", whose forward is at {code.co_filename}:{code.co_firstlineno}"
