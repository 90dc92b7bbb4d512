"""Going between whole weights and the shards that tensor ranks hold."""

from __future__ import annotations

from typing import Any

import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.tensor_parallel import Split
from polymp.interfaces.types import Array, Shape, Tensor
from polymp.registry import backend


def check_divisible(layer: str, sizes: dict[str, int], ranks: int) -> None:
    """Refuse sizes that the tensor ranks cannot share equally, and say which would work."""
    if any(size % ranks for size in sizes.values()):
        common = int(np.gcd.reduce(list(sizes.values())))
        working = [str(count) for count in range(1, common + 1) if common % count == 0]
        described = " and ".join(f"{size} {name}" for name, size in sizes.items())
        raise SetupError(
            f"{layer} has {described}, which {ranks} tensor ranks cannot share equally. "
            f"Tensor-parallel sizes that work: {', '.join(working[:16])}."
        )


def even_split(layer: str, name: str, size: int, dim: int, group: Collectives) -> Split:
    """Describe an equal split of `size` along `dim`. `layer` and `name` are for the error."""
    check_divisible(layer, {name: size}, group.size)
    return Split(group, dim, size, size)


def whole_shape(shape: Shape, split: Split | None) -> tuple[int, ...]:
    """Return the shape of the whole weight, without padding, given the shape of a shard."""
    return tuple(split.size if split and dim == split.dim else n for dim, n in enumerate(shape))


def local_shape(shape: Shape, split: Split | None) -> tuple[int, ...]:
    """Return the shape of a shard, given that of the whole weight."""
    return tuple(
        split.padded_size // split.group.size if split and dim == split.dim else int(n)
        for dim, n in enumerate(shape)
    )


def local_shard(whole: Any, split: Split | None) -> Array:
    """Return this rank's shard of a whole weight, padded with zeros to the shards' common length.

    `whole` is an array, or anything that reads from disk when it is sliced.
    """
    if split is None:
        return np.asarray(whole[...])
    length = split.padded_size // split.group.size
    start = min(split.group.rank * length, split.size)
    stop = min(start + length, split.size)
    # A reader may refuse an empty slice at the very end, so an empty one starts at 0.
    span = slice(start, stop) if start < stop else slice(0, 0)
    part = np.asarray(whole[(slice(None),) * split.dim + (span,)])
    padding = [(0, length - (stop - start) if dim == split.dim else 0) for dim in range(part.ndim)]
    return np.pad(part, padding) if stop - start < length else part


def gathered(shard: Tensor, split: Split | None) -> Tensor:
    """Gather a copy of the whole weight, without its padding. Every tensor rank calls it."""
    if split is not None:
        padded = split.group.all_gather(shard, split.dim)
        shard = backend().kernels.narrow(padded, split.dim, 0, split.size)
    return backend().tensors.clone(shard)
