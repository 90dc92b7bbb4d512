"""How stage 3 cuts a weight into equal flat shards."""

from __future__ import annotations

import math
from dataclasses import dataclass

from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Shape, Tensor
from polymp.native.arrays import numel
from polymp.registry import backend

# A block of more elements travels in several calls, since two calls' worth are alive at a time.
CALL_ELEMENTS = 2**28


@dataclass(frozen=True, eq=False)
class ShardedWeight:
    """A parameter that holds this rank's shard. `number` is the same on every data rank."""

    number: int
    shard: Tensor
    shape: Shape
    block: str
    """Weights of one block travel together."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def padded(whole: Tensor, ranks: int) -> Tensor:
    """Return a flat copy, with the zeros at its end that let the ranks share it equally."""
    tensors, size = backend().tensors, numel(whole)
    flat = tensors.full([size + -size % ranks], 0, tensors.dtype(whole), tensors.device(whole))
    tensors.copy_(tensors.view(flat, 0, whole.shape), whole)
    return flat


def own_shard(whole: Tensor, group: Collectives) -> Tensor:
    """Copy this rank's shard out of a contiguous tensor."""
    tensors, size = backend().tensors, numel(whole)
    length = -(-size // group.size)
    shard = tensors.full([length], 0, tensors.dtype(whole), tensors.device(whole))
    if (real := min(length, size - group.rank * length)) > 0:
        source = tensors.view(whole, group.rank * length, [real])
        tensors.copy_(tensors.view(shard, 0, [real]), source)
    return shard
