"""A PIR graph as plain data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from polymp.porting.capture.graph import Variable
from polymp.porting.capture.sizes import Dim

FREE = -1


@dataclass(frozen=True)
class Result:
    """A value that an operator makes. A list of tensors has no dtype and no shape."""

    id: int
    dtype: str = ""
    shape: tuple[int, ...] = ()
    stops_gradient: bool = False

    def variable(self, existing: Variable | None = None) -> Variable:
        """Give a variable this shape and dtype. A free size is read from the tensor itself.

        So is a size of 0, which Paddle also infers from -1 where a layer adds one row.
        """
        found = existing or Variable()
        found.shape = tuple(Dim(found, dim) if n <= 0 else n for dim, n in enumerate(self.shape))
        found.dtype = self.dtype
        return found


@dataclass(frozen=True)
class Operator:
    name: str
    """Such as "conv2d" or "builtin.combine". That of an operator in place ends in "_"."""
    attributes: Mapping[str, Any]
    inputs: Sequence[int | None]
    results: Sequence[Result]
    line: Callable[[], str] = str
    """Describes the line of the model's code that made it."""


def as_written(attribute: Any) -> Any:
    """Undo the rounding of a setting to float32, so that 1e-05 is not 9.99999974e-06."""
    if isinstance(attribute, float) and abs(attribute) < 1e30:
        short = float(f"{attribute:.7g}")
        return short if float(np.float32(short)) == attribute else attribute
    return attribute
