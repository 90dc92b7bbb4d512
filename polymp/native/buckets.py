"""Laying parameters out in flat buckets."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

from polymp.errors import SetupError
from polymp.interfaces.types import DTYPES, Tensor
from polymp.native.arrays import itemsize, numel
from polymp.registry import backend


class Bucket:
    """The layout of several tensors of one device, end to end in a flat tensor of `dtype`.

    A bucket holds no memory of its own: `allocate` and `pack` return the flat tensor.
    """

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
        """Return the part of `flat` that belongs to the member `index`, in that member's shape."""
        return backend().tensors.view(flat, self.offsets[index], self.shapes[index])

    def pack(self) -> Tensor:
        """Copy the members into a new flat tensor."""
        flat = self.allocate()
        for index, member in enumerate(self.members):
            backend().tensors.copy_(self.view(flat, index), member)
        return flat

    def unpack_(self, flat: Tensor) -> None:
        """Copy `flat` back into the members."""
        for index, member in enumerate(self.members):
            backend().tensors.copy_(member, self.view(flat, index))


def plan_buckets(
    members: Iterable[Tensor],
    limit_bytes: float,
    stored_as: Callable[[str], str] = lambda dtype: dtype,
) -> list[Bucket]:
    """Group tensors, in the order given, into buckets of one dtype and device.

    A tensor over `limit_bytes` gets a bucket of its own. `stored_as` maps a tensor's dtype to that
    of its bucket.
    """
    tensors = backend().tensors
    planned: list[tuple[str, list[Tensor]]] = []
    filling: dict[tuple[str, str], tuple[list[Tensor], int]] = {}
    for member in members:
        dtype = stored_as(tensors.dtype(member))
        if dtype not in DTYPES or not tensors.is_dense(member):
            raise SetupError(
                f"A parameter of shape {tuple(member.shape)} is "
                f"{'sparse' if dtype in DTYPES else dtype}, but gradient buckets and collectives "
                "take dense, real tensors. Store it as such, and convert it in forward."
            )
        kind, size = (dtype, tensors.device(member)), numel(member) * itemsize(dtype)
        contents, used_bytes = filling.get(kind, ([], 0))
        if not contents or used_bytes + size > limit_bytes:
            contents, used_bytes = [], 0
            planned.append((dtype, contents))
        contents.append(member)
        filling[kind] = contents, used_bytes + size
    return [Bucket(contents, dtype) for dtype, contents in planned]
