"""Sorting, and finding the largest and smallest elements. A NaN counts as the largest."""

from __future__ import annotations

from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.native.arrays import is_floating
from polymp.ops import reductions, tensors
from polymp.ops._checks import checked_dim, resized, shape_of
from polymp.ops._promotion import accumulable
from polymp.ops._replaceable import replaceable
from polymp.ops.arranging import flip
from polymp.ops.elementwise import isnan
from polymp.ops.indexing import gather
from polymp.ops.logic import where
from polymp.registry import backend


def argmax(x: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
    """Return the index of the largest value along `dim`.

    Args:
        x: The tensor to search.
        dim: The dimension to search. Unlike in PyTorch, the default is the last one, and not the
            flattened tensor.
        keepdim: Keep that dimension, with size 1.

    Raises:
        SetupError: `x` has no dimension `dim`, or it is empty.

    Example:
        >>> polymp.to_numpy(ops.argmax(polymp.tensor([[0.1, 0.9], [0.7, 0.3]]))).tolist()
        [1, 0]
    """
    if x.ndim == 0:
        return tensors.zeros([], "int64")
    dim = checked_dim(x, dim)
    if x.shape[dim] == 0:
        raise SetupError(f"Dimension {dim} of {shape_of(x)} has no element to choose.")
    index = _argmax(accumulable(tensors.detach(x)), dim)
    return tensors.unsqueeze(index, dim) if keepdim else index


def argmin(x: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
    """Return the index of the smallest value along `dim`, with the arguments of `argmax`."""
    values = accumulable(tensors.detach(x))
    # The lowest integer has no opposite.
    return argmax(-values if is_floating(x) else (values + 1) * -1, dim, keepdim)


def max(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Return the largest values along `dim`, and their indices. Of equal ones, the first wins."""
    return _chosen(x, dim, argmax(x, dim, keepdim=True), keepdim)


def min(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Return the smallest values along `dim`, and their indices. Of equal ones, the first wins."""
    return _chosen(x, dim, argmin(x, dim, keepdim=True), keepdim)


def argsort(x: Tensor, dim: int = -1, descending: bool = False) -> Tensor:
    """Return the indices that sort `x` along `dim`. Equal elements keep their order."""
    if x.ndim == 0 or 0 in x.shape:
        return tensors.zeros(x.shape, "int64")
    x, dim = accumulable(tensors.detach(x)), checked_dim(x, dim)
    if not descending:
        return _argsort(x, dim)
    # Reversing the input too keeps equal elements in their order.
    return flip(_argsort(flip(x, dim), dim), dim) * -1 + (x.shape[dim] - 1)


def sort(x: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """Return `x` sorted along `dim`, and the indices that `argsort` gives."""
    return _chosen(x, dim, argsort(x, dim, descending), keepdim=True)


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """Return the `k` largest values along `dim`, or the smallest, in order, and their indices.

    Which of several equal values are chosen may differ between backends.

    Raises:
        SetupError: `x` has no dimension `dim`, or that has fewer than `k` elements.

    Example:
        >>> values, indices = ops.topk(polymp.tensor([1.0, 5.0, 3.0]), 2)
        >>> polymp.to_numpy(values).tolist(), polymp.to_numpy(indices).tolist()
        ([5.0, 3.0], [1, 2])
    """
    dim = checked_dim(x, dim)
    if not 0 <= k <= x.shape[dim]:
        raise SetupError(f"k is {k}, but dimension {dim} of {shape_of(x)} has {x.shape[dim]}.")
    return _topk(x, k, dim, largest)


def _chosen(x: Tensor, dim: int, index: Tensor, keepdim: bool) -> tuple[Tensor, Tensor]:
    if x.ndim == 0:
        return x, index
    values = gather(x, dim, index)
    if keepdim:
        return values, index
    return tensors.squeeze(values, dim), tensors.squeeze(index, dim)


@replaceable
def _argmax(x: Tensor, dim: int) -> Tensor:
    first_largest = backend().kernels.argmax
    if not is_floating(x):
        return first_largest(x, dim)
    # Paddle's and OneFlow's kernels pass over a NaN.
    missing = isnan(x)
    first_missing = first_largest(tensors.astype(missing, "float32"), dim)
    return where(reductions.any(missing, dim), first_missing, first_largest(x, dim))


@replaceable
def _argsort(x: Tensor, dim: int) -> Tensor:
    """Sort stably in ascending order by comparing all pairs, which takes quadratic memory."""
    size = x.shape[dim]
    own = tensors.reshape(x, resized(x, dim, size, 1))
    other = tensors.reshape(x, resized(x, dim, 1, size))
    own_place, other_place = tensors.positions(own, dim), tensors.positions(other, dim + 1)
    is_less = (other < own) | (isnan(own) & ~isnan(other))
    is_equal = (other == own) | (isnan(own) & isnan(other))
    rank = reductions.sum(is_less | (is_equal & (other_place < own_place)), dim + 1, keepdim=True)
    return reductions.sum(where(rank == other_place, own_place, 0), dim)


@replaceable
def _topk(x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    return _chosen(x, dim, tensors.narrow(argsort(x, dim, largest), dim, 0, k), keepdim=True)
