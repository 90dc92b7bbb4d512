"""Noticing sizes whose formulas grow out of hand, as where each block pads to whole windows.

Export then needs minutes for a block, and its conditions on the sizes become unreadable.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from polymp.porting.capture.tracer import NeedsFixedSizes
from polymp_torch.capture.private import expression_of

_MOST_TERMS = 100  # a size after a ResNet's five strides has about 20


def check_result(result: Any) -> None:
    for size in result.shape if isinstance(result, torch.Tensor) else ():
        if isinstance(size, torch.SymInt) and _terms(expression_of(size)) > _MOST_TERMS:
            raise NeedsFixedSizes(
                "The model cannot be ported: its formulas for sizes grow too long."
            )


@functools.lru_cache(4096)
def _terms(expression: Any) -> int:
    return 1 + sum(map(_terms, expression.args))
