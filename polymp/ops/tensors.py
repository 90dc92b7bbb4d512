"""Making tensors, and changing their shape or dtype."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from polymp.distributed.mesh import current_mesh
from polymp.errors import SetupError, check_integer
from polymp.interfaces.types import Shape, Tensor
from polymp.native.arrays import dtype_name, numel
from polymp.numerics.policy import upcast
from polymp.ops._checks import checked_dim, shape_of
from polymp.registry import backend


def full(shape: Shape, value: float, dtype: Any = "float32") -> Tensor:
    """A tensor of one value, on the mesh's device."""
    return backend().tensors.full(shape, value, dtype_name(dtype), current_mesh().device)


def zeros(shape: Shape, dtype: Any = "float32") -> Tensor:
    """`full` with the value 0."""
    return full(shape, 0, dtype)


def ones(shape: Shape, dtype: Any = "float32") -> Tensor:
    """`full` with the value 1."""
    return full(shape, 1, dtype)


def arange(count: int, dtype: Any = "int64") -> Tensor:
    """0, 1, ..., count - 1."""
    return astype(backend().kernels.arange(count, current_mesh().device), dtype)


def dtype(x: Tensor) -> str:
    """The name of the tensor's dtype, such as "float32"."""
    return backend().tensors.dtype(x)


def astype(x: Tensor, dtype: Any) -> Tensor:
    """A differentiable cast. `dtype` may be a name, such as "bf16" or "int64"."""
    return backend().tensors.cast(x, dtype_name(dtype))


def detach(x: Tensor) -> Tensor:
    """The same values, through which no gradient flows."""
    return backend().autograd.detach(x)


def reshape(x: Tensor, shape: Shape) -> Tensor:
    """One size may be -1."""
    known = math.prod(size for size in shape if size != -1)
    sizes = [numel(x) // max(known, 1) if size == -1 else size for size in shape]
    if list(shape).count(-1) > 1 or min(sizes, default=0) < 0 or math.prod(sizes) != numel(x):
        raise SetupError(f"Cannot reshape {shape_of(x)} to {tuple(shape)}.")
    return backend().kernels.reshape(x, sizes)


def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the dimensions from `start_dim` through `end_dim`."""
    shape, start, end = shape_of(x), checked_dim(x, start_dim), checked_dim(x, end_dim) + 1
    return reshape(x, (*shape[:start], math.prod(shape[start:end]), *shape[end:]))


def unsqueeze(x: Tensor, dim: int) -> Tensor:
    """Add a dimension of size 1."""
    shape, dim = shape_of(x), checked_dim(x, dim, extra=1)
    return reshape(x, (*shape[:dim], 1, *shape[dim:]))


def squeeze(x: Tensor, dim: int) -> Tensor:
    """Remove `dim` if its size is 1."""
    shape, dim = shape_of(x), checked_dim(x, dim)
    return reshape(x, (*shape[:dim], *shape[dim + 1 :])) if shape[dim] == 1 else x


def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Put the dimensions in this order."""
    order = [checked_dim(x, dim) for dim in dims]
    if sorted(order) != list(range(x.ndim)):
        raise SetupError(f"dims is {tuple(dims)}, which is no order for shape {shape_of(x)}.")
    return backend().kernels.permute(x, order)


def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swap two dimensions."""
    order, first, second = list(range(x.ndim)), checked_dim(x, dim0), checked_dim(x, dim1)
    order[first], order[second] = second, first
    return permute(x, order)


def expand(x: Tensor, shape: Shape) -> Tensor:
    """Repeat dimensions of size 1, or add leading ones; -1 keeps a size."""
    return backend().kernels.expand(x, shape)


def narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    """`length` entries of `dim`, from `start` on."""
    dim = checked_dim(x, dim)
    first = start + x.shape[dim] if start < 0 else start
    if first < 0 or length < 0 or first + length > x.shape[dim]:
        raise SetupError(
            f"Cannot take {length} from position {start} of dimension {dim} in {shape_of(x)}."
        )
    return backend().kernels.narrow(x, dim, first, length)


def split(x: Tensor, sizes: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    """Pieces of the given sizes. One integer is the size of each piece, not their number."""
    total = x.shape[checked_dim(x, dim)]
    if not isinstance(sizes, Sequence):
        check_integer("sizes", sizes)
        sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
    if sum(sizes) != total:
        raise SetupError(f"sizes {tuple(sizes)} do not add up to dimension {dim} of {shape_of(x)}.")
    starts = itertools.accumulate(sizes, initial=0)
    return [narrow(x, dim, start, size) for start, size in zip(starts, sizes, strict=False)]


def chunk(x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    """At most `chunks` pieces, of which only the last may be smaller."""
    check_integer("chunks", chunks)
    return split(x, math.ceil(x.shape[checked_dim(x, dim)] / chunks), dim)


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join along `dim`. Half formats that are mixed with others become float32."""
    if len({dtype(x) for x in tensors}) > 1:
        tensors = [upcast(x) for x in tensors]
    return backend().kernels.concat(tensors, checked_dim(tensors[0], dim))


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join along a new dimension."""
    # Built on cat, because OneFlow's own stack has a wrong gradient on split tensors.
    return cat([unsqueeze(x, dim) for x in tensors], dim)


def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """The elements that `index` picks along `dim`."""
    return backend().kernels.gather(x, checked_dim(x, dim), astype(index, "int64"))
