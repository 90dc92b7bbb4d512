"""Laying parameters out in flat buckets."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

from polymp.interfaces.types import Tensor
from polymp.native.arrays import itemsize, numel
from polymp.registry import backend


class Bucket:
    """Where each of some tensors of one dtype and device lies in a flat tensor."""

    def __init__(self, members: Sequence[Tensor], dtype: str) -> None:
        self.members = list(members)
        self.dtype = dtype
        self.device = backend().tensors.device(members[0])
        self.shapes = [tuple(member.shape) for member in members]
        self.sizes = [numel(member) for member in members]
        *self.offsets, self.size = itertools.accumulate(self.sizes, initial=0)

    def allocate(self) -> Tensor:
        return backend().tensors.full([self.size], 0, self.dtype, self.device)

    def view(self, flat: Tensor, index: int) -> Tensor:
        return backend().tensors.view(flat, self.offsets[index], self.shapes[index])

    def pack(self) -> Tensor:
        flat = self.allocate()
        for index, member in enumerate(self.members):
            backend().tensors.copy_(self.view(flat, index), member)
        return flat

    def unpack_(self, flat: Tensor) -> None:
        for index, member in enumerate(self.members):
            backend().tensors.copy_(member, self.view(flat, index))


def plan_buckets(
    members: Iterable[Tensor],
    limit_bytes: float,
    stored_as: Callable[[str], str] = lambda dtype: dtype,
) -> list[Bucket]:
    """Fill buckets in the order given. A tensor over the limit gets a bucket of its own."""
    tensors = backend().tensors
    planned: list[tuple[str, list[Tensor]]] = []
    filling: dict[tuple[str, str], tuple[list[Tensor], int]] = {}
    for member in members:
        dtype = stored_as(tensors.dtype(member))
        kind, size = (dtype, tensors.device(member)), numel(member) * itemsize(dtype)
        held, used = filling.get(kind, ([], 0))
        if not held or used + size > limit_bytes:
            held, used = [], 0
            planned.append((dtype, held))
        held.append(member)
        filling[kind] = held, used + size
    return [Bucket(held, dtype) for dtype, held in planned]
