"""Initial weights: PyTorch's distributions, drawn in NumPy so that every backend gets the same."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from polymp.distributed.mesh import current_mesh
from polymp.errors import SetupError, check_choice, check_integer
from polymp.interfaces.tensor_parallel import Split
from polymp.interfaces.types import FLOAT_DTYPES, Array, Shape, Tensor
from polymp.native.arrays import dtype_name, tensor
from polymp.native.splits import own_shard
from polymp.registry import backend


def uniform(shape: Shape, fan_in: int) -> Array:
    if (generator := current_mesh().random.next_weights()) is None:
        return np.zeros(shape, np.float32)
    values = generator.random(tuple(shape), np.float32)
    values -= 0.5
    values *= 2 / math.sqrt(fan_in)
    return values


def embedding(rows: int, width: int, padding_idx: int | None, std: float) -> Array:
    check_integer("num_embeddings", rows)
    check_integer("embedding_dim", width)
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise SetupError(f"padding_idx is {padding_idx}, but there are only {rows} embeddings.")
    if (generator := current_mesh().random.next_weights()) is None:
        return np.zeros((rows, width), np.float32)
    values = generator.standard_normal((rows, width), np.float32)
    values *= std
    if padding_idx is not None:
        values[padding_idx] = 0
    return values


def parameter(values: Array, dtype: Any = None, device: str | None = None) -> Tensor:
    name = dtype_name(dtype or "float32")
    check_choice("dtype", name, FLOAT_DTYPES)
    return backend().tensors.parameter(tensor(values, name, device))


def weight_and_bias(
    shape: Shape,
    bias: bool,
    dtype: Any,
    device: str | None,
    splits: Mapping[str, Split] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Drawn whole and then cut, so that the values do not depend on the number of ranks."""

    def draw(key: str, size: Shape) -> Tensor:
        values = uniform(size, fan_in=math.prod(shape[1:]))
        return parameter(own_shard(values, (splits or {}).get(key)), dtype, device)

    return draw("weight", shape), draw("bias", shape[:1]) if bias else None
