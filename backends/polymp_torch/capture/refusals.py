"""Saying why a model cannot be ported, and where in its code."""

from __future__ import annotations

import inspect
import linecache
import re
import traceback
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch
from torch.fx.traceback import annotate

import polymp
from polymp.errors import SetupError

_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, polymp.__file__, __file__))
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_LINE = "polymp line"

ON_VALUES = (
    "Sizes and branches may not depend on a tensor's values. Compute every case and choose with "
    "torch.where, or multiply by a mask instead of indexing with it."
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


def layer_label(name: str, layer: object) -> str:
    return f"{name or 'the model'} ({type(layer).__name__})"


def noting_the_line() -> AbstractContextManager[object]:
    """Note the model's running line on new nodes. Export's own stacks skip helper functions."""
    return annotate({_LINE: _users_line(_places(traceback.walk_stack(inspect.currentframe())))})


def line_of_node(node: torch.fx.Node) -> str:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    noted = node.meta.get("custom", {}).get(_LINE)
    return noted or _users_line((file, int(line)) for file, line in reversed(frames))


def line_of_error(error: BaseException) -> str:
    return _users_line(reversed([*_places(traceback.walk_tb(error.__traceback__))]))


def _places(frames: Iterable[tuple[FrameType, int]]) -> Iterable[tuple[str, int]]:
    return ((frame.f_code.co_filename, line) for frame, line in frames)


def _users_line(places: Iterable[tuple[str, int]]) -> str:
    """Describe the first of these files and lines that is the model's own, if any is."""
    for file, line in places:
        if not is_library(file):
            return f"{file}:{line}: `{linecache.getline(file, line).strip()}`"
    return ""


def is_library(file: str) -> bool:
    """Whether a file is PyTorch's or polymp's, and not the model's."""
    return file.startswith((*_LIBRARIES, "<frozen")) or file.endswith("contextlib.py")


def first_line(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line[:300].rstrip('.')}"


def line_of_definition(layer: torch.nn.Module) -> str:
    code = getattr(inspect.unwrap(type(layer).forward), "__code__", None)
    if code is None or is_library(code.co_filename):
        return ""
    return f", whose forward is at {code.co_filename}:{code.co_firstlineno}"
