"""Initial weights: PyTorch's distributions, drawn in NumPy so that every backend gets the same."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from polymp.distributed.mesh import current_mesh
from polymp.errors import SetupError, check_choice, check_integer
from polymp.interfaces.tensor_parallel import Split
from polymp.interfaces.types import FLOAT_DTYPES, Array, Shape, Tensor
from polymp.native import deferring, placeholders
from polymp.native.arrays import dtype_name, tensor
from polymp.native.splits import local_shape, local_shard
from polymp.nn.drawing import fill_normal, fill_uniform
from polymp.registry import backend


def parameter(values: Array, dtype: Any = None, device: str | None = None) -> Tensor:
    """A parameter with a copy of `values`, in float32 unless `dtype` says otherwise."""
    return backend().tensors.parameter(tensor(values, _float_dtype(dtype), device))


def weight_and_bias(
    shape: Shape,
    bias: bool,
    dtype: Any,
    device: str | None,
    splits: Mapping[str, Split] | None = None,
    *,
    fan_in: int | None = None,
    outputs: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The parameters of a linear layer or a convolution, uniform within `1 / sqrt(fan_in)` of 0.

    By default the weight's first dimension holds the outputs, and the others the fan-in.
    """

    def fill(out: Array, generator: np.random.Generator) -> None:
        fill_uniform(out, generator, width=2 / math.sqrt(fan_in or math.prod(shape[1:])))

    def draw(name: str, size: Shape) -> Tensor:
        return _random_parameter(size, fill, dtype, device, (splits or {}).get(name))

    return draw("weight", shape), draw("bias", [outputs or shape[0]]) if bias else None


def embedding(
    rows: int,
    width: int,
    padding_idx: int | None,
    std: float,
    dtype: Any,
    device: str | None,
    split: Split | None = None,
) -> Tensor:
    """An embedding's weight: normal with the deviation `std`, and zero in row `padding_idx`."""
    check_integer("num_embeddings", rows)
    check_integer("embedding_dim", width)
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise SetupError(f"padding_idx is {padding_idx}, but there are only {rows} embeddings.")

    def fill(out: Array, generator: np.random.Generator) -> None:
        fill_normal(out, generator, std)
        if padding_idx is not None:
            out.reshape(rows, width)[padding_idx] = 0

    return _random_parameter((rows, width), fill, dtype, device, split)


def _random_parameter(
    shape: Shape,
    fill: Callable[[Array, np.random.Generator], None],
    dtype: Any,
    device: str | None,
    split: Split | None,
) -> Tensor:
    """This rank's shard of a weight whose flat values `fill` draws.

    The weight is drawn whole and then cut, so that it does not depend on the number of ranks.
    """
    tensors, mesh = backend().tensors, current_mesh()
    generator = mesh.random.next_weights()  # None asks for zeros
    is_whole = split is None or split.group.size == 1

    def drawn() -> Array:
        values = np.zeros(shape, np.float32)
        if generator is not None:
            fill(values.reshape(-1), copy.deepcopy(generator))
        return local_shard(values, split)

    if deferring.is_deferring() and _float_dtype(dtype) == "float32" and all(shape):
        weight = tensors.parameter(tensors.full([1], 0, "float32", "cpu"))
        tensors.set_storage_(weight, placeholders.float32(local_shape(shape, split), drawn))
        return weight
    if is_whole and (device or mesh.device) == "cpu" and _float_dtype(dtype) == "float32":
        # Drawing into the tensor's own memory saves a copy, and the page faults of a second array.
        weight = tensors.full([int(size) for size in shape], 0, "float32", "cpu")
        if (memory := tensors.host_view(weight)) is not None:
            if generator is not None:
                fill(memory, generator)
            return tensors.parameter(weight)
    return parameter(drawn(), dtype, device)


def _float_dtype(dtype: Any) -> str:
    name = dtype_name(dtype or "float32")
    check_choice("dtype", name, FLOAT_DTYPES)
    return name
