"""The contracts for processes: devices, random state and communication between ranks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, TypeAlias

from polymp.interfaces.kernels import Kernels
from polymp.interfaces.types import Tensor

Wait: TypeAlias = Callable[[], object]
"""A function that blocks until an operation has ended, and raises if it failed."""
Mark: TypeAlias = Callable[[], bool]
"""A function that tells at once, in any thread, whether a card has reached a point in its queue."""


class Transport(ABC):
    """The framework's communication within one group, on which the core builds `Collectives`.

    Only `send` and `receive_` are required. The collectives are composed from them, and a backend
    overrides those that its framework has. Ranks count from 0 within the group. Every tensor is
    flat and contiguous, has at least one element, and has one of `dtypes`. A failure or a timeout
    raises `RuntimeError` or `OSError`.

    Only the composed collectives use the arguments, so a subclass that overrides all three need
    not call `__init__`.

    Args:
        kernels: The backend's operators.
        rank: This process's rank within the group.
        size: The number of ranks in the group.
    """

    name = "native"
    dtypes: Collection[str]
    """What it can carry, at least float32, float64, int32 and int64. The core widens the rest."""
    is_local = False
    """Whether it only copies memory, so that it does not pay to send fewer bytes in more calls."""
    needs_watchdog = False
    """Whether a late rank makes it wait without raising. The core then ends the process in time."""

    def __init__(self, kernels: Kernels, rank: int, size: int) -> None:
        self._kernels, self._rank, self._size = kernels, rank, size

    @abstractmethod
    def send(self, tensor: Tensor, target: int) -> None:
        """Send a tensor to rank `target`. It may block until that rank receives it."""

    @abstractmethod
    def receive_(self, tensor: Tensor, source: int) -> None:
        """Wait for the next tensor from rank `source`, and write it into `tensor`."""

    def broadcast_(self, tensor: Tensor, source: int) -> None:
        """Overwrite `tensor` on every rank with that of rank `source`."""
        if source != self._rank:
            self.receive_(tensor, source)
            return
        for target in range(self._size):
            if target != source:
                self.send(tensor, target)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Return the equally long tensors of all ranks, concatenated in rank order."""
        parts = [self._kernels.tensors.clone(tensor) for _ in range(self._size)]
        for source, part in enumerate(parts):
            self.broadcast_(part, source)
        return self._kernels.concat(parts, 0)

    def start_all_gather(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start `all_gather`, and return a function that waits for its result.

        This composed form blocks, so only an override lets ZeRO 3 fetch while it computes.
        """
        joined = self.all_gather(tensor)
        return lambda: joined

    def all_reduce_(self, tensor: Tensor, op: Literal["sum", "max"]) -> Wait:
        """Start reducing `tensor` over the ranks in place. It is never in half precision.

        Several reductions may be under way at once. This composed form blocks, so only an
        override lets communication overlap the backward pass.
        """
        kernels = self._kernels
        rows = kernels.reshape(self.all_gather(tensor), [self._size, tensor.shape[0]])
        reduced = kernels.reduce("sum" if op == "sum" else "amax", rows, [0], False)
        kernels.tensors.copy_(tensor, reduced)
        return lambda: None

    def mark(self) -> Mark | None:
        """Mark the end of the work that calls have left queued on a card, for the watchdog."""
        return None

    # Optional shortcuts. Where one declines, the core uses the methods above.

    def allocate(self, lengths: Sequence[int]) -> list[Tensor] | None:
        """Return float32 zeros in memory that is faster to reduce, or None. It is collective."""
        return None

    def sum_shares_(self, tensor: Tensor) -> Wait | None:
        """Start a reduce-scatter in place, or return None to have the tensor all-reduced.

        Afterwards only this rank's `polymp.distributed.group.share_of` it must hold the sum.
        """
        return None

    def all_gather_shards_(self, runs: Sequence[Sequence[Tensor]]) -> bool:
        """Overwrite the tensors `runs[r]` with rank r's, for every r, and return True.

        Return False to have them packed into one tensor and gathered.
        """
        return False

    def all_to_all(self, tensor: Tensor) -> Tensor | None:
        """Send the r-th equal part to rank r, and return the received parts, concatenated.

        Return None to have it done by sends.
        """
        return None


class Runtime(ABC):
    """A backend's primitives for its process: the device, the other ranks and random state."""

    can_share_card = False
    """Whether ranks that use the same card can still talk to each other, which NCCL refuses."""

    @abstractmethod
    def cuda_devices(self) -> int:
        """Return the number of cards that the framework can use. It is called before `start`."""

    def assigned_card(self) -> int | None:
        """Return the card that the framework's own settings give to this rank, if they give one."""
        return None

    def card_problem(self, index: int) -> str | None:
        """Return a sentence on why the framework cannot compute on a card, or None if it can."""
        return None

    @abstractmethod
    def start(self, device: str, timeout: float) -> tuple[int, int]:
        """Select `device`, join the other ranks if there are any, and return (rank, world size).

        It is called once. The launcher's variables, such as RANK and WORLD_SIZE, describe the job.
        `timeout` is how many seconds any later operation may wait for another rank.
        """

    @abstractmethod
    def connect(self, partition: Sequence[Sequence[int]]) -> Transport:
        """Make a group of each list of global ranks, and return the transport of this rank's.

        Every rank calls it with the same lists, which are equally long and hold each rank once.
        """

    def connect_hosts(self, partition: Sequence[Sequence[int]]) -> Transport | None:
        """Connect ranks that run on cards as `connect` does, but for CPU tensors.

        With None, small control messages go through the cards, and each one stalls them.
        """
        return None

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seed the framework's default random generators."""

    @abstractmethod
    def random_state(self) -> Any:
        """Return a copy of the states of this rank's default generators, on card and host."""

    @abstractmethod
    def set_random_state(self, state: Any) -> None:
        """Restore a result of `random_state`, so that the same numbers are drawn again."""

    @abstractmethod
    def encode_random_state(self, state: Any) -> Any:
        """Turn a result of `random_state` into a value that JSON can hold, for a checkpoint."""

    @abstractmethod
    def decode_random_state(self, encoded: Any) -> Any:
        """Undo `encode_random_state`, whose result has been through JSON."""

    def generator_mark(self) -> object:
        """Return a value that changes whenever the framework's own random functions draw."""
        return self.encode_random_state(self.random_state())

    def keeping_host_generator(self) -> AbstractContextManager[object]:
        """On a card, undo whatever happens meanwhile to the state of the host's generator."""
        return nullcontext()

    def is_tracing(self) -> bool:
        """Tell whether operators are being recorded into a graph, rather than run."""
        return False
