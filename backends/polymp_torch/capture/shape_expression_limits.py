"""Noticing sizes whose formulas grow out of hand, as where each block pads to whole windows.

Export then needs minutes for a block, and its conditions on the sizes become unreadable.
"""

from __future__ import annotations

import functools
import json
from typing import Any

import torch

from polymp.errors import SetupError
from polymp.porting import writing
from polymp.porting.program import Program
from polymp.support import storage
from polymp_torch.capture.private import expression_of

_MOST_TERMS = 100  # a size after a ResNet's five strides has about 20


class IntricateSizes(SetupError):
    """The capture should be made again, with every size fixed but the batch's."""

    def __init__(self) -> None:
        super().__init__("The model cannot be ported: its formulas for sizes nest too deeply.")


def check_result(result: Any) -> None:
    for size in result.shape if isinstance(result, torch.Tensor) else ():
        if isinstance(size, torch.SymInt) and _terms(expression_of(size)) > _MOST_TERMS:
            raise IntricateSizes


def check_program(program: Program) -> None:
    """Refuse what the reader of a model's folder would."""
    try:
        storage.check_depth(json.loads(writing.to_text(program)))
    except RecursionError:
        raise IntricateSizes from None


@functools.lru_cache(4096)
def _terms(expression: Any) -> int:
    return 1 + sum(map(_terms, expression.args))
