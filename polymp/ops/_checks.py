"""Argument handling that the operators share."""

from __future__ import annotations

from collections.abc import Sequence

from polymp.errors import SetupError, check_integer
from polymp.interfaces.kernels import Pair
from polymp.interfaces.types import Tensor


def shape_of(x: Tensor) -> tuple[int, ...]:
    return tuple(x.shape)


def checked_dim(x: Tensor, dim: int, extra: int = 0) -> int:
    """Return `dim` as a non-negative index, and refuse one that `x` does not have.

    `extra` is the number of dimensions that are about to be added.
    """
    count = x.ndim + extra
    if not -count <= dim < count:
        raise SetupError(f"dim is {dim}, which a tensor of shape {shape_of(x)} does not have.")
    return dim % count


def pair(setting: str, value: int | Sequence[int], minimum: int = 1) -> Pair:
    """Return a setting for height and width, given as one integer for both or as two."""
    values = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(values) != 2:
        raise SetupError(f"{setting} is {value!r}; it must be one integer or two.")
    for each in values:
        check_integer(setting, each, minimum)
    return values[0], values[1]
