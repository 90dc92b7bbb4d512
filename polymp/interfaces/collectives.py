"""The contract of a group of ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Protocol, TypeAlias

from polymp.interfaces.runtime import Wait
from polymp.interfaces.types import Shape, Tensor

ReduceOp: TypeAlias = Literal["sum", "mean", "max", "min"]


class Collectives(Protocol):
    """Every member calls the same operations in the same order.

    Tensors may have any dtype and strides. Results are new tensors with no history.
    """

    @property
    def rank(self) -> int:
        """This process's place in the group."""

    @property
    def size(self) -> int: ...

    @property
    def device(self) -> str: ...

    @property
    def on_host(self) -> Collectives:
        """The same ranks, for messages that must not wait for a card."""

    @property
    def transport(self) -> str | None:
        """Whether tensors travel through "shared" memory or the "native" engine; None if alone."""

    def all_reduce(self, tensor: Tensor, op: ReduceOp = "sum") -> Tensor:
        """Half formats are summed in float32, and a NaN on any rank survives "max" and "min"."""

    def allocate(self, lengths: Sequence[int]) -> list[Tensor]:
        """Flat float32 zeros, in the memory that `start_sum_` is fastest on."""

    def start_sum_(self, flat: Tensor, divisor: float = 1, scatter: bool = False) -> Wait:
        """Start replacing `flat` with its sum over `divisor`, and return at once.

        With `scatter`, only this rank's share of `ceil(length / size)` elements need be right.
        """

    def all_gather_shards_(self, runs: Sequence[Sequence[Tensor]]) -> None:
        """Give the flat float32 tensors `runs[r]` the values that they have on rank r."""

    def all_gather(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """The equally shaped tensors of all ranks, joined along `dim`."""

    def reduce_scatter(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """This rank's equal share, along `dim`, of the sum."""

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """Rank r gets the r-th equal run of rows from every rank, joined in their order."""

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor: ...

    def send(self, tensor: Tensor, target: int) -> None:
        """Only the two ranks take part. It may block until the target receives."""

    def receive(self, shape: Shape, dtype: str, source: int) -> Tensor: ...

    def barrier(self) -> None: ...
