"""Saying why a model cannot be ported, and where in its code."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch

import polymp
from polymp.errors import SetupError

_LIBRARIES = tuple(
    f"{Path(file).parent}/" for file in (torch.__file__, polymp.__file__, __file__)
)
_FRAME = re.compile(r'File "([^"]+)", line (\d+), in .*\n +(.*)')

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


def users_line(stack: str) -> str:
    """Return the innermost line of a formatted stack that is the model's own, if there is one."""
    frames = [frame for frame in _FRAME.findall(stack) if not is_library(frame[0])]
    return "{}:{}: `{}`".format(*frames[-1]) if frames else ""


def line_of_error(error: BaseException) -> str:
    return users_line("".join(traceback.format_tb(error.__traceback__)))


def is_library(file: str) -> bool:
    """Whether a file is PyTorch's or polymp's, and not the model's."""
    return file.startswith((*_LIBRARIES, "<frozen")) or file.endswith("contextlib.py")


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def line_of_definition(layer: torch.nn.Module) -> str:
    code = getattr(inspect.unwrap(type(layer).forward), "__code__", None)
    if code is None or is_library(code.co_filename):
        return ""
    return f", whose forward is at {code.co_filename}:{code.co_firstlineno}"
