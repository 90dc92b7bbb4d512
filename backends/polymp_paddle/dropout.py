"""Stand-ins for Paddle's dropout functions, which its layers call by these names."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from paddle import Tensor
from paddle.nn import functional

from polymp.distributed.mesh import current_mesh
from polymp.ops.random import alpha_dropped, dropped

_own_dropout = functional.dropout


def _dropout(
    x: Tensor = None,
    p: float = 0.5,
    axis: int | Sequence[int] | None = None,
    training: bool = True,
    inplace: bool = False,
    mode: str = "upscale_in_train",
    name: str | None = None,
    *,
    input: Tensor = None,
) -> Tensor:
    x = input if x is None else x
    if not (training and current_mesh().random.drops):  # one mode scales in evaluation
        return _own_dropout(x, p, axis, False, inplace, mode, name)
    drawn = range(x.ndim) if axis is None else np.atleast_1d(axis) % x.ndim
    shape = [n if at in drawn else 1 for at, n in enumerate(x.shape)]
    result = dropped(x.clone() if inplace else x, float(p), shape=shape)  # a product saves both
    if mode != "upscale_in_train":
        result = result * (1 - float(p))
    if inplace and axis is None:
        x[...] = result
    return result


def _alpha_dropout(
    by_channel: bool, x: Tensor, p: float = 0.5, training: bool = True, name: str | None = None
) -> Tensor:
    return alpha_dropped(x, p, training, by_channel)


DROPOUT_FUNCTIONS: list[tuple[object, str, Any]] = [
    (functional, "dropout", _dropout),
    (functional.common, "dropout", _dropout),  # where dropout2d and its like find it
    (functional, "alpha_dropout", functools.partial(_alpha_dropout, False)),
    (functional, "feature_alpha_dropout", functools.partial(_alpha_dropout, True)),
]
