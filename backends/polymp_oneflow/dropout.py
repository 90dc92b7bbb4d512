"""Stand-ins for OneFlow's dropout functions."""

from __future__ import annotations

import functools

from oneflow import Tensor
from oneflow.nn import functional

from polymp.ops.random import channel_shape, dropped
from polymp_oneflow import private


def dropout(
    spatial_dims: int,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    generator: object = None,
    *,
    addend: Tensor | None = None,
) -> Tensor:
    """Drop the last `spatial_dims` axes whole."""
    shape = channel_shape(input, spatial_dims) if spatial_dims else None
    result = dropped(input, p, training, shape)
    if inplace and result is not input:
        input[...] = result
    return result if addend is None else result + addend


DROPOUT_FUNCTIONS = [
    (namespace, f"dropout{dims}d" if dims else "dropout", functools.partial(dropout, dims))
    for namespace in (functional, private.FUNCTIONS)
    for dims in range(4)
]
