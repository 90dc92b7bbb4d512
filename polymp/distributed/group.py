"""A group of ranks, whose collectives are right for every dtype on top of any transport."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import get_args

import numpy as np

from polymp.distributed import stalls, traffic
from polymp.errors import CollectiveError, SetupError, check_choice
from polymp.interfaces.collectives import ReduceOp
from polymp.interfaces.runtime import Transport, Wait
from polymp.interfaces.types import DTYPES, FLOAT_DTYPES, HALF_DTYPES, Shape, Tensor
from polymp.registry import backend

UNEVEN_RANKS = (
    "Another rank has ended, is late or is in a different operation. Every rank must make the "
    "same calls, so each needs the same number of batches."
)


@stalls.waits_for_ranks
class Group:
    """Implements `polymp.interfaces.collectives.Collectives`, which documents the methods.

    A group flattens tensors, casts them to a dtype that its transport handles correctly, and
    composes the operations that the transport lacks. A group of one rank has no transport.
    """

    def __init__(
        self, ranks: tuple[int, ...], rank: int, transport: Transport | None, device: str
    ) -> None:
        self.ranks, self.rank, self.size = ranks, rank, len(ranks)
        self._transport = transport
        self.device = device
        self.on_host = self
        self.timing: Callable[[str], contextlib.AbstractContextManager[object]] | None = None
        """Puts an operation under a watchdog's time limit, if the transport needs one."""

    @property
    def transport(self) -> str | None:
        return self._transport.name if self._transport else None

    def __repr__(self) -> str:
        return f"Group(ranks={self.ranks})"

    def __deepcopy__(self, memo: object) -> Group:
        return self  # a copy of a model talks over the same connections

    def all_reduce(self, tensor: Tensor, op: ReduceOp = "sum") -> Tensor:
        check_choice("op", op, get_args(ReduceOp))
        tensors = backend().tensors
        dtype = tensors.dtype(tensor)
        if op == "mean" and dtype not in FLOAT_DTYPES:
            raise SetupError(f'A "mean" needs a floating tensor, not {dtype}. Cast it first.')
        if op == "sum" and self._sums_by_exchange(tensor):
            flat, size = _flat_copy(tensor, dtype), math.prod(tensor.shape)
            padding = tensors.full([-size % self.size], 0, dtype, self.device)
            even = backend().kernels.concat([flat, padding], 0) if size % self.size else flat
            return tensors.view(self.all_gather(self._exchanged_sum(even)), 0, tensor.shape)
        flat = _flat_copy(tensor, _arithmetic_dtype(dtype))
        if op in ("sum", "mean"):
            self.start_sum_(flat, self.size if op == "mean" else 1)()
        elif op == "max":
            flat = self._maximum(flat)
        else:
            # Negating the smallest integer would overflow; -1 - x never does.
            shift = 0 if dtype in FLOAT_DTYPES else 1
            flat = -shift - self._maximum(-shift - flat)
        return _restored_like(flat, tensor)

    def allocate(self, lengths: Sequence[int]) -> list[Tensor]:
        if self._transport and lengths and all(lengths):
            with self._as_collective_error("an allocation"):
                if shared := self._transport.allocate(lengths):
                    return shared
        return [backend().tensors.full([length], 0, "float32", self.device) for length in lengths]

    def start_sum_(self, flat: Tensor, divisor: float = 1, scatter: bool = False) -> Wait:
        tensors = backend().tensors
        wire = tensors.cast(flat, _arithmetic_dtype(tensors.dtype(flat)))
        wait: Wait = lambda: None  # noqa: E731
        if self._transport and flat.shape[0]:
            with self._as_collective_error("all_reduce"):
                started = scatter and self._transport.sum_shares_(wire)
                wait = started or self._transport.all_reduce_(wire, "sum")
            self._note(wire, 1 if started else 2)

        def finish() -> None:
            with self._as_collective_error("all_reduce"):
                wait()
            if divisor != 1:
                tensors.scale_(wire, 1 / divisor)
            if wire is not flat:
                tensors.copy_(flat, wire)

        return finish

    def all_gather_shards_(self, runs: Sequence[Sequence[Tensor]]) -> None:
        if self._transport is None:
            return
        with self._as_collective_error("all_gather"):
            if self._transport.all_gather_shards_(runs):
                traffic.note(sum(map(_bytes_of, runs[self.rank])) * (self.size - 1))
                return
        # The transport has no such operation, so each rank packs its shards into one padded tensor.
        tensors = backend().tensors
        totals = [sum(shard.shape[0] for shard in shards) for shards in runs]
        padding = tensors.full([max(totals) - totals[self.rank]], 0, "float32", self.device)
        joined = self.all_gather(backend().kernels.concat([*runs[self.rank], padding], 0))
        for rank, shards in enumerate(runs):
            start = rank * max(totals)
            for shard in shards if rank != self.rank else ():
                tensors.copy_(shard, tensors.view(joined, start, shard.shape))
                start += shard.shape[0]

    def all_gather(self, tensor: Tensor, dim: int = 0) -> Tensor:
        tensors, kernels = backend().tensors, backend().kernels
        shape = list(tensor.shape) or [1]
        dim = _checked_dim(dim, len(shape))
        flat = self._for_the_wire(tensor)
        if self._transport and flat.shape[0]:
            with self._as_collective_error("all_gather"):
                flat = self._transport.all_gather(flat)
            self._note(flat)
        if dim == 0:
            joined = kernels.reshape(flat, [self.size * shape[0], *shape[1:]])
        else:
            parts = [tensors.view(flat, n * math.prod(shape), shape) for n in range(self.size)]
            joined = kernels.concat(parts, dim)
        return tensors.cast(joined, tensors.dtype(tensor))

    def start_all_gather(self, flat: Tensor) -> Callable[[], Tensor]:
        tensors = backend().tensors
        dtype = tensors.dtype(flat)
        if not (self._transport and flat.shape[0]):
            return lambda: self.all_gather(flat)
        wire = tensors.cast(flat, self._wire_dtype(dtype))
        with self._as_collective_error("all_gather"):
            wait = self._transport.start_all_gather(wire)
        self._note(wire, self.size)

        def finish() -> Tensor:
            with self._as_collective_error("all_gather"):
                joined = wait()
            return tensors.cast(joined, dtype)

        return finish

    def reduce_scatter(self, tensor: Tensor, dim: int = 0) -> Tensor:
        tensors, kernels = backend().tensors, backend().kernels
        dim, dtype = _checked_dim(dim, tensor.ndim), tensors.dtype(tensor)
        length = self._shard_length(tensor, dim)
        parts = [kernels.narrow(tensor, dim, rank * length, length) for rank in range(self.size)]
        if self._sums_by_exchange(tensor):
            flat = kernels.concat([_flat_copy(part, dtype) for part in parts], 0)
            return _restored_like(self._exchanged_sum(flat), parts[self.rank])
        flat = kernels.concat([_flat_copy(part, _arithmetic_dtype(dtype)) for part in parts], 0)
        self.start_sum_(flat, scatter=True)()
        return _restored_like(tensors.clone(share_of(flat, self.rank, self.size)), parts[self.rank])

    def all_to_all(self, tensor: Tensor) -> Tensor:
        self._shard_length(tensor, _checked_dim(0, tensor.ndim))
        flat = self._for_the_wire(tensor)
        if self._transport and flat.shape[0]:
            with self._as_collective_error("all_to_all"):
                native = self._transport.all_to_all(flat)
            if native is not None:
                self._note(flat)
            flat = self._all_to_all_by_sends(flat) if native is None else native
        return _restored_like(flat, tensor)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        check_choice("source", source, range(self.size))
        flat = self._for_the_wire(tensor)
        if self._transport and flat.shape[0]:
            with self._as_collective_error("broadcast"):
                self._transport.broadcast_(flat, source)
            self._note(flat)
        return _restored_like(flat, tensor)

    def send(self, tensor: Tensor, target: int) -> None:
        transport, flat = self._transport_to(target), self._for_the_wire(tensor)
        if flat.shape[0]:
            with self._as_collective_error("send"):
                transport.send(flat, target)
            traffic.note(_bytes_of(flat))

    def receive(self, shape: Shape, dtype: str, source: int) -> Tensor:
        tensors, transport = backend().tensors, self._transport_to(source)
        flat = tensors.full([math.prod(shape)], 0, self._wire_dtype(dtype), self.device)
        if flat.shape[0]:
            with self._as_collective_error("receive"):
                transport.receive_(flat, source)
        return tensors.cast(backend().kernels.reshape(flat, shape), dtype)

    def barrier(self) -> None:
        tensors = backend().tensors
        tensors.to_numpy(self.all_reduce(tensors.full([1], 0, "float32", self.device)))

    def _shard_length(self, tensor: Tensor, dim: int) -> int:
        """Return each rank's length along `dim`, which must divide evenly."""
        length, rest = divmod(tensor.shape[dim], self.size)
        if rest:
            raise SetupError(
                f"Cannot scatter dimension {dim} of shape {tuple(tensor.shape)} evenly over "
                f"{self.size} ranks."
            )
        return length

    def _sums_by_exchange(self, tensor: Tensor) -> bool:
        """Whether a tensor's terms should travel in half precision, and be summed on arrival."""
        dtype, transport = backend().tensors.dtype(tensor), self._transport
        is_carried = transport is not None and not transport.is_local and dtype in transport.dtypes
        return is_carried and dtype in HALF_DTYPES and math.prod(tensor.shape) > 0

    def _exchanged_sum(self, flat: Tensor) -> Tensor:
        """Return this rank's equal share of the sum, which is taken in float32 and rounded once."""
        tensors, kernels = backend().tensors, backend().kernels
        terms = kernels.reshape(tensors.cast(self.all_to_all(flat), "float32"), [self.size, -1])
        return tensors.cast(kernels.reduce("sum", terms, [0], False), tensors.dtype(flat))

    def _note(self, flat: Tensor, times: int = 1) -> None:
        """Count an operation in which a rank sends all of `flat` but its own share."""
        traffic.note(times * _bytes_of(flat) * (self.size - 1) / self.size)

    def _all_to_all_by_sends(self, flat: Tensor) -> Tensor:
        tensors, length = backend().tensors, flat.shape[0] // self.size
        outgoing = [tensors.view(flat, rank * length, [length]) for rank in range(self.size)]
        incoming = list(outgoing)
        # One order of the pairs for everyone, so that no two ranks wait for each other.
        for source, target in itertools.permutations(range(self.size), 2):
            if source == self.rank:
                self.send(outgoing[target], target)
            elif target == self.rank:
                incoming[source] = self.receive([length], tensors.dtype(flat), source)
        return backend().kernels.concat(incoming, 0)

    def _maximum(self, flat: Tensor) -> Tensor:
        tensors, kernels = backend().tensors, backend().kernels
        dtype, count = tensors.dtype(flat), flat.shape[0]
        if not (self._transport and count):
            return flat
        if dtype in FLOAT_DTYPES:  # a MAX may drop a NaN, so the NaNs travel as flags as well
            flat = kernels.concat(
                [flat, tensors.cast(kernels.elementwise("isnan", flat), dtype)], 0
            )
        with self._as_collective_error("all_reduce"):
            self._transport.all_reduce_(flat, "max")()
        self._note(flat, 2)
        if dtype not in FLOAT_DTYPES:
            return flat
        nan = tensors.full([count], math.nan, dtype, tensors.device(flat))
        return kernels.where(flat[count:] > 0, nan, flat[:count])

    def _transport_to(self, peer: int) -> Transport:
        check_choice("The other rank", peer, (n for n in range(self.size) if n != self.rank))
        assert self._transport is not None
        return self._transport

    def _wire_dtype(self, dtype: str) -> str:
        """Return the dtype in which the transport carries values of `dtype`."""
        is_carried = self._transport is None or dtype in self._transport.dtypes
        return dtype if is_carried else _arithmetic_dtype(dtype)

    def _for_the_wire(self, tensor: Tensor) -> Tensor:
        return _flat_copy(tensor, self._wire_dtype(backend().tensors.dtype(tensor)))

    @contextlib.contextmanager
    def _as_collective_error(self, operation: str) -> Iterator[None]:
        """Tell the launcher of a transport's failure, and raise it with the ranks involved."""
        try:
            if self.timing:
                with self.timing(operation):
                    yield
            else:
                yield
        except (RuntimeError, OSError) as error:
            stalls.report_waiting()
            raise CollectiveError(
                f"Rank {self.ranks[self.rank]} failed in {operation} over ranks {self.ranks}: "
                f"{str(error).partition(chr(10))[0].rstrip('.')}. {UNEVEN_RANKS}"
            ) from error


def share_of(flat: Tensor, rank: int, ranks: int) -> Tensor:
    """Return a view of one rank's equal share of `flat`. The last shares may be short or empty."""
    total = flat.shape[0]
    length = -(-total // ranks)
    size = max(min(length, total - rank * length), 0)
    return backend().tensors.view(flat, rank * length if size else 0, [size])


def _bytes_of(flat: Tensor) -> int:
    dtype = backend().tensors.dtype(flat)
    length: int = flat.shape[0]
    return length * (2 if dtype in HALF_DTYPES else np.dtype(dtype).itemsize)


def _arithmetic_dtype(dtype: str) -> str:
    """Return a dtype that holds every value of `dtype` and that every transport can reduce."""
    if dtype not in DTYPES:
        raise SetupError(f"Collectives cannot carry {dtype}. Send it as real numbers instead.")
    if dtype in HALF_DTYPES:
        return "float32"
    return dtype if dtype in ("float32", "float64", "int64") else "int32"


def _flat_copy(tensor: Tensor, dtype: str) -> Tensor:
    tensors = backend().tensors
    is_cast_a_copy = tensors.dtype(tensor) != dtype and tensors.is_contiguous(tensor)
    source = backend().autograd.detach(tensor) if is_cast_a_copy else tensors.clone(tensor)
    copy = tensors.cast(source, dtype)
    return backend().kernels.reshape(copy, [math.prod(tensor.shape)])


def _restored_like(flat: Tensor, template: Tensor) -> Tensor:
    """Give a flat result the shape and dtype of `template`."""
    tensors = backend().tensors
    return tensors.cast(backend().kernels.reshape(flat, template.shape), tensors.dtype(template))


def _checked_dim(dim: int, ndim: int) -> int:
    check_choice("dim", dim, range(-ndim, ndim))
    return dim % ndim
