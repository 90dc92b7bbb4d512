"""Primitives for processes: devices, random state and traffic between ranks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, TypeAlias

from polymp.interfaces.types import Tensor

Wait: TypeAlias = Callable[[], object]
"""Blocks until an operation has ended, and raises if it failed."""


class Transport(ABC):
    """The framework's own collectives over one group. Ranks count from 0 within the group.

    Every tensor is contiguous, has at least one element and is of one of `dtypes`.
    """

    name = "native"
    dtypes: Collection[str]

    @abstractmethod
    def all_reduce_(self, tensor: Tensor, op: Literal["sum", "max"]) -> Wait:
        """Start a reduction in place, and return before it ends. Never given a half format."""

    @abstractmethod
    def all_gather(self, tensor: Tensor) -> Tensor:
        """The flat tensors of all ranks, end to end."""

    def allocate(self, lengths: Sequence[int]) -> list[Tensor] | None:
        """Collective: float32 zeros that it can sum faster than others, if there are any."""
        return None

    def sum_shares_(self, tensor: Tensor) -> Wait | None:
        """Start summing each rank's `share_of` a flat tensor, or None to have it all-reduced."""
        return None

    def all_gather_shards_(self, runs: Sequence[Sequence[Tensor]]) -> bool:
        """Give the flat `runs[r]` rank r's values, or False to have them packed and gathered."""
        return False

    def all_to_all(self, tensor: Tensor) -> Tensor | None:
        """Of a flat tensor, or None to have it done by sends."""
        return None

    @abstractmethod
    def broadcast_(self, tensor: Tensor, source: int) -> None: ...

    @abstractmethod
    def send(self, tensor: Tensor, target: int) -> None: ...

    @abstractmethod
    def receive_(self, tensor: Tensor, source: int) -> None: ...


class Runtime(ABC):
    can_share_card = False
    """Whether ranks that use the same card can still talk to each other, which NCCL refuses."""

    @abstractmethod
    def cuda_devices(self) -> int: ...

    @abstractmethod
    def start(self, device: str, timeout: float) -> tuple[int, int]:
        """Join the other ranks, if any, and return the rank and the world size."""

    @abstractmethod
    def connect(self, partition: Sequence[Sequence[int]]) -> Transport:
        """Called by every rank with the same groups; returns the transport of the caller's."""

    def connect_hosts(self, partition: Sequence[Sequence[int]]) -> Transport | None:
        """As `connect`, for the CPU tensors of ranks on cards. Else each message stalls a card."""
        return None

    @abstractmethod
    def seed(self, seed: int) -> None: ...

    @abstractmethod
    def random_state(self) -> Any:
        """A copy of the state of the generator that dropout on this rank's device draws from."""

    @abstractmethod
    def set_random_state(self, state: Any) -> None: ...

    @abstractmethod
    def encode_random_state(self, state: Any) -> Any:
        """As something that JSON can hold."""

    @abstractmethod
    def decode_random_state(self, encoded: Any) -> Any: ...

    def is_tracing(self) -> bool:
        """Whether operators are being recorded into a graph, rather than run."""
        return False
