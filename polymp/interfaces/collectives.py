"""The contract of a group of ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, Protocol, TypeAlias

from polymp.interfaces.runtime import Wait
from polymp.interfaces.types import Shape, Tensor

ReduceOp: TypeAlias = Literal["sum", "mean", "max", "min"]


class Collectives(Protocol):
    """A group of ranks, such as `mesh.dp_group`, with collectives that suit every dtype.

    The core builds it on a backend's `Transport`. Every member must call the same operations in
    the same order. Tensors may have any dtype and strides. Results are new tensors, detached from
    autograd.
    """

    @property
    def rank(self) -> int:
        """This process's rank within the group."""

    @property
    def size(self) -> int:
        """The number of ranks in the group."""

    @property
    def device(self) -> str:
        """The device of the tensors that the group carries."""

    @property
    def on_host(self) -> Collectives:
        """A group of the same ranks, for small messages that must not wait for a card."""

    @property
    def transport(self) -> str | None:
        """How tensors travel: "shared" memory, the framework's "native" way, or None if alone."""

    def all_reduce(self, tensor: Tensor, op: ReduceOp = "sum") -> Tensor:
        """Reduce a tensor over the ranks.

        Half precision is summed in float32, and a NaN on any rank survives "max" and "min".
        """

    def allocate(self, lengths: Sequence[int]) -> list[Tensor]:
        """Return flat float32 zeros, in the memory on which `start_sum_` is fastest."""

    def start_sum_(self, flat: Tensor, divisor: float = 1, scatter: bool = False) -> Wait:
        """Start replacing `flat` with its sum over the ranks divided by `divisor`, without waiting.

        With `scatter`, only this rank's share of `ceil(length / size)` elements need be right.
        """

    def all_gather_shards_(self, runs: Sequence[Sequence[Tensor]]) -> None:
        """Give the flat float32 tensors `runs[r]` the values that they have on rank r."""

    def all_gather(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Concatenate the equally shaped tensors of all ranks along `dim`."""

    def start_all_gather(self, flat: Tensor) -> Callable[[], Tensor]:
        """Start `all_gather` of a flat tensor, which must stay unchanged. The result waits."""

    def reduce_scatter(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """Sum a tensor over the ranks, and return this rank's equal share along `dim`."""

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """Send the r-th equal block of rows to rank r, and concatenate the blocks received."""

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """Return the tensor of rank `source`. Every rank passes one of that shape and dtype."""

    def send(self, tensor: Tensor, target: int) -> None:
        """Send a tensor to rank `target`, which alone takes part. It may block until received."""

    def receive(self, shape: Shape, dtype: str, source: int) -> Tensor:
        """Wait for the tensor that rank `source` sends, and return it."""

    def barrier(self) -> None:
        """Wait until every rank has called it."""
