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
from polymp.ops._checks import checked_dim, shape_of
from polymp.ops._promotion import result_dtype
from polymp.ops._replaceable import replaceable
from polymp.registry import backend


def full(shape: Shape, value: float, dtype: Any = "float32") -> Tensor:
    """Return a tensor that is filled with one value, on this rank's device.

    Args:
        shape: A sequence of sizes, which is empty for a scalar.
        value: The value of every element.
        dtype: A name such as "float32" or "bf16", or NumPy's or the framework's dtype.

    Raises:
        SetupError: `dtype` is unknown.

    Example:
        >>> polymp.to_numpy(ops.full([2], 7, "int64")).tolist()
        [7, 7]
    """
    return backend().tensors.full(shape, value, dtype_name(dtype), current_mesh().device)


def zeros(shape: Shape, dtype: Any = "float32") -> Tensor:
    """Return a tensor of zeros on this rank's device, with `shape` and `dtype` as for `full`."""
    return full(shape, 0, dtype)


def ones(shape: Shape, dtype: Any = "float32") -> Tensor:
    """Return a tensor of ones on this rank's device, with `shape` and `dtype` as for `full`."""
    return full(shape, 1, dtype)


def arange(count: int, dtype: Any = "int64") -> Tensor:
    """Return the numbers from 0 to `count - 1` on this rank's device; `dtype` is as for `full`."""
    return astype(backend().kernels.arange(count, current_mesh().device), dtype)


def positions(x: Tensor, dim: int, count: int | None = None) -> Tensor:
    """Return the indices of dimension `dim`, or `count` of them, shaped to broadcast with `x`."""
    count = x.shape[dim] if count is None else count
    indices = backend().kernels.arange(count, backend().tensors.device(x))
    return reshape(indices, [count if at == dim else 1 for at in range(x.ndim)])


def filled_like(x: Tensor, shape: Shape, value: float) -> Tensor:
    """Return a tensor of `shape` that is filled with `value`, with the dtype and device of `x`."""
    return backend().tensors.full(shape, value, dtype(x), backend().tensors.device(x))


def dtype(x: Tensor) -> str:
    """Return the name of a tensor's dtype, such as "float32", in the same form on any backend."""
    return backend().tensors.dtype(x)


def astype(x: Tensor, dtype: Any) -> Tensor:
    """Cast a tensor to another dtype, differentiably.

    Args:
        x: The tensor to cast.
        dtype: A name such as "int64" or "bf16", or NumPy's or the framework's dtype.

    Raises:
        SetupError: `dtype` is unknown.

    Example:
        >>> ops.dtype(ops.astype(ops.ones([2]), "bf16"))
        'bfloat16'
    """
    return backend().tensors.cast(x, dtype_name(dtype))


def detach(x: Tensor) -> Tensor:
    """Return a tensor with the values of `x`, through which no gradient flows."""
    return backend().autograd.detach(x)


def reshape(x: Tensor, shape: Shape) -> Tensor:
    """Return the elements of `x`, in the same order, in another shape.

    Args:
        x: The tensor to reshape.
        shape: The new sizes. One of them may be -1, and is then inferred.

    Raises:
        SetupError: The new shape does not hold exactly the elements of `x`.

    Example:
        >>> tuple(ops.reshape(ops.arange(12), (3, -1)).shape)
        (3, 4)
    """
    sizes, count = list(shape), numel(x)
    if -1 in sizes:
        sizes[sizes.index(-1)] = count // max(-math.prod(sizes), 1)
    if min(sizes, default=0) < 0 or math.prod(sizes) != count:
        raise SetupError(f"Cannot reshape {shape_of(x)} to {tuple(shape)}.")
    return backend().kernels.reshape(x, sizes)


def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge a range of dimensions into one.

    Args:
        x: The tensor to flatten.
        start_dim: The first dimension to merge.
        end_dim: The last dimension to merge, inclusive.

    Raises:
        SetupError: `x` lacks one of the two dimensions.

    Example:
        >>> tuple(ops.flatten(ops.zeros([2, 3, 4]), 0, 1).shape)
        (6, 4)
    """
    shape, start, end = shape_of(x), checked_dim(x, start_dim), checked_dim(x, end_dim) + 1
    return reshape(x, (*shape[:start], math.prod(shape[start:end]), *shape[end:]))


def unsqueeze(x: Tensor, dim: int) -> Tensor:
    """Insert a dimension of size 1, which becomes dimension `dim` of the result.

    Raises:
        SetupError: The result would have no dimension `dim`.
    """
    shape, dim = shape_of(x), checked_dim(x, dim, extra=1)
    return reshape(x, (*shape[:dim], 1, *shape[dim:]))


def squeeze(x: Tensor, dim: int) -> Tensor:
    """Remove dimension `dim` if its size is 1, and otherwise return `x`.

    Raises:
        SetupError: `x` has no dimension `dim`.
    """
    shape, dim = shape_of(x), checked_dim(x, dim)
    return reshape(x, (*shape[:dim], *shape[dim + 1 :])) if shape[dim] == 1 else x


def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Reorder the dimensions of a tensor.

    Args:
        x: The tensor to reorder.
        dims: For each dimension of the result, the dimension of `x` that it comes from.

    Raises:
        SetupError: `dims` does not name each dimension exactly once.

    Example:
        >>> tuple(ops.permute(ops.zeros([2, 3, 4]), (2, 0, 1)).shape)
        (4, 2, 3)
    """
    order = [checked_dim(x, dim) for dim in dims]
    if sorted(order) != list(range(x.ndim)):
        raise SetupError(f"dims is {tuple(dims)}, which is no order for shape {shape_of(x)}.")
    return backend().kernels.permute(x, order)


def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swap dimensions `dim0` and `dim1` of a tensor.

    Raises:
        SetupError: `x` lacks one of the two dimensions.
    """
    order, first, second = list(range(x.ndim)), checked_dim(x, dim0), checked_dim(x, dim1)
    order[first], order[second] = second, first
    return backend().kernels.permute(x, order)


def expand(x: Tensor, shape: Shape) -> Tensor:
    """Broadcast a tensor to a larger shape.

    Args:
        x: The tensor to broadcast. Only its dimensions of size 1 can grow.
        shape: The new sizes, which may add leading dimensions. -1 keeps a size.

    Example:
        >>> tuple(ops.expand(ops.zeros([3, 1]), (2, -1, 4)).shape)
        (2, 3, 4)
    """
    return backend().kernels.expand(x, shape)


def narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    """Return a slice of a tensor along one dimension.

    Args:
        x: The tensor to slice.
        dim: The dimension to slice.
        start: The first index. A negative one counts from the end.
        length: The number of indices to take.

    Raises:
        SetupError: `x` has no dimension `dim`, or the slice does not fit in it.

    Example:
        >>> polymp.to_numpy(ops.narrow(ops.arange(5), 0, start=-3, length=2)).tolist()
        [2, 3]
    """
    dim = checked_dim(x, dim)
    first = start + x.shape[dim] if start < 0 else start
    if first < 0 or length < 0 or first + length > x.shape[dim]:
        raise SetupError(
            f"Cannot take {length} from position {start} of dimension {dim} in {shape_of(x)}."
        )
    return backend().kernels.narrow(x, dim, first, length)


def split(x: Tensor, sizes: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    """Cut a tensor into pieces of the given sizes along one dimension.

    Args:
        x: The tensor to cut.
        sizes: The size of each piece. A single integer is the size of every piece, and not their
            number as in Paddle; the last piece may then be smaller.
        dim: The dimension to cut.

    Raises:
        SetupError: `x` has no dimension `dim`, a single size is not a positive integer, or the
            sizes do not add up to the dimension's.

    Example:
        >>> [polymp.to_numpy(piece).tolist() for piece in ops.split(ops.arange(5), 2)]
        [[0, 1], [2, 3], [4]]
    """
    total = x.shape[checked_dim(x, dim)]
    if not isinstance(sizes, Sequence):
        check_integer("sizes", sizes)
        sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
    if sum(sizes) != total:
        raise SetupError(f"sizes {tuple(sizes)} do not add up to dimension {dim} of {shape_of(x)}.")
    starts = itertools.accumulate(sizes, initial=0)
    return [narrow(x, dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@replaceable
def read_only_split(x: Tensor, sizes: int | Sequence[int], dim: int) -> Sequence[Tensor]:
    """`split` for pieces that nothing writes to, whose gradients a framework joins in one copy."""
    return split(x, sizes, dim)


def chunk(x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    """Cut a tensor into at most `chunks` pieces, of which only the last may be smaller.

    Args:
        x: The tensor to cut.
        chunks: The number of pieces to aim for. Their size is rounded up, so there may be fewer.
        dim: The dimension to cut.

    Raises:
        SetupError: `x` has no dimension `dim`, or `chunks` is not a positive integer.

    Example:
        >>> [polymp.to_numpy(piece).tolist() for piece in ops.chunk(ops.arange(5), 2)]
        [[0, 1, 2], [3, 4]]
    """
    check_integer("chunks", chunks)
    return split(x, math.ceil(x.shape[checked_dim(x, dim)] / chunks), dim)


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along an existing dimension.

    Args:
        tensors: Tensors whose shapes differ only in `dim`. Their dtypes are promoted to one.
        dim: The dimension to join along.

    Raises:
        SetupError: The tensors have no dimension `dim`.

    Example:
        >>> joined = ops.cat([ops.zeros([1], "bf16"), ops.ones([2])])
        >>> ops.dtype(joined), polymp.to_numpy(joined).tolist()
        ('float32', [0.0, 1.0, 1.0])
    """
    common = result_dtype(*tensors)
    # As in PyTorch, an empty vector may join anything: that is how a cache starts.
    parts = [x for x in tensors if shape_of(x) != (0,)] or list(tensors)
    dim = checked_dim(parts[0], dim)
    parts = [x for x in parts if x.shape[dim]] or parts[:1]
    return backend().kernels.concat([astype(x, common) for x in parts], dim)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along a new dimension.

    Args:
        tensors: Tensors of one shape. Mixed dtypes are treated as in `cat`.
        dim: Where the new dimension lies in the result.

    Raises:
        SetupError: The result would have no dimension `dim`.

    Example:
        >>> tuple(ops.stack([ops.zeros([3]), ops.ones([3])], dim=1).shape)
        (3, 2)
    """
    # Built on cat, because OneFlow's own stack has a wrong gradient on split tensors.
    return cat([unsqueeze(x, dim) for x in tensors], dim)
