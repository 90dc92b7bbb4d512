"""A user's batch: checking it, cutting it into micro-batches, and weighing those."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from polymp.distributed.mesh import current_mesh
from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.native.arrays import tensor, to_numpy
from polymp.registry import backend
from polymp.support.tree import tree_leaves, tree_map

CountFunction: TypeAlias = Callable[[Any], Any]


class MicroBatches(list[Any]):
    """A batch that is cut already. Its parts have equally many rows, but may differ in length."""


class Batch:
    """One rank's batch: nested containers of arrays with one leading dimension, and constants."""

    def __init__(self, tree: Any, count_fn: CountFunction | None) -> None:
        self.tree, self._count_fn = tree, count_fn
        self.arrays = [leaf for leaf in tree_leaves(tree) if _has_rows(leaf)]
        sizes = {array.shape[0] for array in self.arrays}
        if len(sizes) != 1:
            shapes = ", ".join(str(tuple(array.shape)) for array in self.arrays) or "no array"
            raise SetupError(
                f"A batch needs NumPy arrays or {backend().name} tensors with one leading "
                f"dimension, but this one has {shapes}."
            )
        (self.rows,) = sizes

    def with_arrays(self, arrays: Sequence[Any]) -> Any:
        """The batch's containers and constants, with these arrays in place of its own."""
        replacements = iter(arrays)
        return tree_map(
            lambda leaf: next(replacements) if _has_rows(leaf) else _constant(leaf), self.tree
        )

    def replaced(self, arrays: Sequence[Any]) -> Batch:
        return Batch(self.with_arrays(arrays), self._count_fn)

    def split(self, size: int | None) -> list[Batch]:
        """Micro-batches of at most `size` rows."""
        if isinstance(self.tree, MicroBatches):
            return [Batch(each, self._count_fn) for each in self.tree]
        if size is None or size >= self.rows:
            return [self]
        starts = range(0, self.rows, size)
        return [self.replaced([each[at : at + size] for each in self.arrays]) for at in starts]

    def count(self) -> float:
        """The batch's weight in the mean."""
        if self._count_fn is None or not self.rows:
            return float(self.rows)
        count = to_numpy(self._count_fn(self.tree))
        if count.size != 1 or count.dtype.kind not in "iufb" or not 0 <= count.item() < math.inf:
            raise SetupError(f"count_fn returned {count!r}; it must return one number, 0 or more.")
        return float(count.item())

    def tensors(self) -> list[Tensor]:
        """Copies of the arrays on the mesh's device. Floating ones become float32."""
        return [_as_tensor(array) for array in self.arrays]

    def checksum(self) -> list[int]:
        """A checksum of each array on the host. Reading the others would stall the device."""
        tensors = backend().tensors
        on_host = [x for x in self.arrays if not tensors.is_tensor(x) or tensors.device(x) == "cpu"]
        return [zlib.crc32(to_numpy(array).tobytes()) for array in on_host]

    def layout(self) -> str:
        """Everything about the batch but its number of rows and the values in its arrays."""
        described = [(tuple(each.shape[1:]), str(each.dtype)) for each in self.arrays]
        return repr(self.with_arrays(described))


@dataclass(frozen=True)
class RankBatch:
    """What the other ranks know of one data rank's batch."""

    rows: int
    """The leading dimension of its arrays."""
    total_rows: int
    """Of all micro-batches together, which is more than `rows` for `MicroBatches`."""
    counts: list[float]
    """The weight of each micro-batch."""
    layout: int
    is_borrowed: bool = False
    """Whether the rank has no rows, and holds a micro-batch of another rank's with weight 0."""


@dataclass(frozen=True)
class GlobalBatch:
    """One step's batch over all data ranks, as this rank knows it."""

    own: Batch
    micro_batches: list[Batch]
    counts: list[float]
    """The weight of each of this rank's micro-batches."""
    ranks: list[RankBatch]
    """By data rank."""
    is_borrowed: bool = False
    """As in this rank's `RankBatch`."""
    step: int = 0
    """The number of the step that it is for, or that its evaluation follows."""

    @property
    def rows(self) -> int:
        return sum(rank.total_rows for rank in self.ranks if not rank.is_borrowed)

    def row_numbers(self) -> list[range]:
        """Where in the whole batch each of this rank's micro-batches lies."""
        earlier = self.ranks[: current_mesh().dp_rank]
        first = sum(rank.total_rows for rank in earlier if not rank.is_borrowed)
        bounds = itertools.accumulate((each.rows for each in self.micro_batches), initial=first)
        return list(itertools.starmap(range, itertools.pairwise(bounds)))

    @property
    def total(self) -> float:
        return sum(sum(rank.counts) for rank in self.ranks)


def _has_rows(leaf: Any) -> bool:
    is_numbers = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU"
    return (is_numbers or backend().tensors.is_tensor(leaf)) and leaf.ndim > 0


def _constant(leaf: Any) -> Any:
    is_scalar = isinstance(leaf, (np.ndarray, np.generic)) or backend().tensors.is_tensor(leaf)
    return to_numpy(leaf).item() if is_scalar and leaf.ndim == 0 else leaf


def _as_tensor(array: Any) -> Tensor:
    tensors = backend().tensors
    if not tensors.is_tensor(array):
        return tensor(array)
    dtype = "float32" if "float" in tensors.dtype(array) else tensors.dtype(array)
    if tensors.device(array) != current_mesh().device:
        return tensor(array, dtype)
    # A copy, because OneFlow's graph corrupts an input that is not contiguous.
    return tensors.cast(tensors.clone(array), dtype)
