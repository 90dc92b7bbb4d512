"""Reading parts of a tensor: by slices, and by tensors of indices."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polymp.errors import SetupError, check_integer
from polymp.interfaces.types import Tensor
from polymp.native.arrays import tensor, to_numpy
from polymp.ops import tensors
from polymp.ops._checks import checked_dim, common_shape, resized, shape_of
from polymp.ops._indices import checked_indices
from polymp.ops._promotion import cast_like, widened
from polymp.ops._replaceable import replaceable
from polymp.ops.logic import where
from polymp.registry import backend


def slice(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """Return `x[start:end:step]` along `dim`, with Python's rules for the ends.

    Raises:
        SetupError: `x` has no dimension `dim`, or `step` is not positive.

    Example:
        >>> polymp.to_numpy(ops.slice(ops.arange(6), 0, -5, None, 2)).tolist()
        [1, 3, 5]
    """
    dim = checked_dim(x, dim)
    taken = sliced_range(x, dim, start, end, step)
    if len(taken) == x.shape[dim]:
        return x
    if step == 1 or len(taken) < 2:
        return backend().kernels.narrow(x, dim, taken.start if taken else 0, len(taken))
    return x[(*[builtins.slice(None)] * dim, builtins.slice(taken.start, taken.stop, step))]


def select(x: Tensor, dim: int, index: int) -> Tensor:
    """Return entry `index` of dimension `dim`, without that dimension. It may be negative."""
    return tensors.squeeze(tensors.narrow(x, dim, index, 1), dim)


def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Pick elements along one dimension by index, as `torch.gather` does.

    Args:
        x: The tensor to pick from.
        dim: The dimension that `index` refers to.
        index: Integer indices, with as many dimensions as `x`. The result has this shape. polymp
            does not check their range.

    Raises:
        SetupError: `x` has no dimension `dim`.

    Example:
        >>> x = polymp.tensor([[1.0, 2.0], [3.0, 4.0]])
        >>> polymp.to_numpy(ops.gather(x, 1, polymp.tensor([[1], [0]]))).tolist()
        [[2.0], [3.0]]
    """
    dim = checked_dim(x, dim)
    return cast_like(backend().kernels.gather(widened(x), dim, tensors.astype(index, "int64")), x)


def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Return the entries of dimension `dim` that the vector `index` lists.

    Raises:
        SetupError: `x` has no dimension `dim`, or `index` is not a vector of integers in range.
    """
    dim = checked_dim(x, dim)
    if index.ndim > 1:
        raise SetupError(f"index_select needs a vector of indices, but got {shape_of(index)}.")
    return take(x, dim, checked_index(index, x.shape[dim]))


def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """Index with tensors of integers, as `x[indices]` does in PyTorch and NumPy.

    Args:
        x: The tensor to pick from.
        indices: For each of the first dimensions, a tensor of indices, or None to take all of it.
            The tensors broadcast together, and a negative index counts from the end.

    Raises:
        SetupError: An index is out of range, the tensors do not broadcast, or one is boolean, which
            would make the result's shape depend on its values.

    Example:
        >>> x = ops.reshape(ops.arange(6), (2, 3))
        >>> polymp.to_numpy(ops.index(x, [None, polymp.tensor([-1, 0])])).tolist()
        [[2, 0], [5, 3]]
    """
    places = Places.of(x, indices)
    return tensors.reshape(take(places.merged(x), places.dim, places.offsets), places.picked_shape)


def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    """Return, as a vector, the elements at which a boolean mask of the same shape is true.

    The result's size depends on the mask's values, so a compiled step cannot hold it.

    Raises:
        SetupError: The mask is not boolean, or has another shape.

    Example:
        >>> x = polymp.tensor([[1, 5], [7, 2]])
        >>> polymp.to_numpy(ops.masked_select(x, x > 2)).tolist()
        [5, 7]
    """
    if tensors.dtype(mask) != "bool" or shape_of(mask) != shape_of(x):
        raise SetupError(
            f"masked_select needs a boolean mask of shape {shape_of(x)}, but got "
            f"{tensors.dtype(mask)} of shape {shape_of(mask)}."
        )
    places = tensor(np.flatnonzero(to_numpy(mask)), device=backend().tensors.device(x))
    return take(tensors.reshape(x, [-1]), 0, places)


def one_hot(x: Tensor, num_classes: int) -> Tensor:
    """Return int64 rows of `num_classes` zeros, each with a 1 at the index that `x` holds."""
    check_integer("num_classes", num_classes)
    classes = tensors.unsqueeze(checked_index(x, num_classes), -1)
    return tensors.astype(classes == tensors.positions(classes, x.ndim, num_classes), "int64")


@dataclass(frozen=True)
class Places:
    """Tensors of indices, as one tensor of offsets into the indexed dimensions merged into one."""

    order: list[int]
    """An order of the dimensions in which the indexed ones are neighbours."""
    dim: int
    """Where the indexed dimensions start in that order."""
    count: int
    offsets: Tensor
    picked_shape: tuple[int, ...]
    """The shape of `x[indices]`."""

    @staticmethod
    def of(x: Tensor, indices: Sequence[Tensor | None]) -> Places:
        given = {dim: each for dim, each in enumerate(indices) if each is not None}
        if not given or len(indices) > x.ndim:
            raise SetupError(
                f"Indexing {shape_of(x)} needs at least one tensor of indices, and at most "
                f"{x.ndim} entries; got {len(given)} in {len(indices)}."
            )
        shape = common_shape("Indexing", *(each.shape for each in given.values()))
        offsets = None
        for dim, each in given.items():
            own = checked_index(each, x.shape[dim], from_end=True)
            offsets = own if offsets is None else offsets * x.shape[dim] + own
        assert offsets is not None
        # The indices' shape takes the place of neighbouring dimensions, and otherwise comes first.
        first = min(given) if max(given) - min(given) < len(given) else 0
        others = [dim for dim in range(x.ndim) if dim not in given]
        sizes = [x.shape[dim] for dim in others]
        order = [*others[:first], *given, *others[first:]]
        return Places(order, first, len(given), offsets, (*sizes[:first], *shape, *sizes[first:]))

    def merged(self, x: Tensor) -> Tensor:
        return tensors.flatten(tensors.permute(x, self.order), self.dim, self.dim + self.count - 1)

    def unmerged(self, merged: Tensor, x: Tensor) -> Tensor:
        """Undo `merged(x)` for a tensor of that shape."""
        ordered = tensors.reshape(merged, [x.shape[dim] for dim in self.order])
        return tensors.permute(ordered, [self.order.index(dim) for dim in range(x.ndim)])


def sliced_range(x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> range:
    check_integer("step", step)
    return range(x.shape[dim])[start:end:step]


def checked_index(index: Tensor, size: int, from_end: bool = False) -> Tensor:
    """Return indices into `size` entries as int64. `from_end` allows negative ones."""
    if "int" not in tensors.dtype(index):
        raise SetupError(
            f"Indices must be integers, but got {tensors.dtype(index)}. In place of a boolean "
            "mask, use ops.where."
        )
    index = tensors.astype(index, "int64")
    if from_end:
        index = where((index < 0) & (index >= -size), index + size, index)
    return checked_indices("An index", index, size)


def take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Return the entries of dimension `dim` that `index` lists, in any shape and all in range."""
    count = math.prod(index.shape)
    if count == 0 or 0 in x.shape:
        return tensors.filled_like(x, resized(x, dim, count), 0)
    return cast_like(_index_select(widened(x), dim, tensors.reshape(index, [count])), x)


def spread(index: Tensor, dim: int, shape: Sequence[int]) -> Tensor:
    """Repeat the indices for dimension `dim` over the others of `shape`, as `gather` needs."""
    along = [size if at == dim else 1 for at, size in enumerate(shape)]
    return tensors.expand(tensors.reshape(index, along), shape)


@replaceable
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return backend().kernels.gather(x, dim, spread(index, dim, resized(x, dim, index.shape[0])))
