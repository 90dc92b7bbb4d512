"""Collectives that are right for every dtype, on top of a framework's own."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from typing import get_args

from polymp.errors import CollectiveError, SetupError, check_choice
from polymp.interfaces.collectives import ReduceOp
from polymp.interfaces.runtime import Transport, Wait
from polymp.interfaces.types import FLOAT_DTYPES, HALF_DTYPES, Shape, Tensor
from polymp.registry import backend

# A rank that has failed should be seen to end first, and not the peers that it left behind.
_HEAD_START_SECONDS = 1.5

UNEVEN_RANKS = (
    "Another rank has ended, is late or is in a different operation. Every rank must make the "
    "same calls, so each needs the same number of batches."
)


class Group:
    """Implements `polymp.interfaces.collectives.Collectives`."""

    def __init__(
        self, ranks: tuple[int, ...], rank: int, transport: Transport | None, device: str
    ) -> None:
        self.ranks, self.rank, self.size = ranks, rank, len(ranks)
        self._transport = transport
        self._device = device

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
        flat = _flat_copy(tensor, _arithmetic_dtype(dtype))
        if op in ("sum", "mean"):
            self.start_sum_(flat, self.size if op == "mean" else 1)()
        elif op == "max":
            flat = self._maximum(flat)
        else:
            # Negating the smallest integer would overflow; -1 - x never does.
            shift = 0 if dtype in FLOAT_DTYPES else 1
            flat = -shift - self._maximum(-shift - flat)
        return _like(flat, tensor)

    def start_sum_(self, flat: Tensor, divisor: float = 1) -> Wait:
        tensors = backend().tensors
        wire = tensors.cast(flat, _arithmetic_dtype(tensors.dtype(flat)))
        wait: Wait = lambda: None  # noqa: E731
        if self._transport and flat.shape[0]:
            with self._explained("all_reduce"):
                wait = self._transport.all_reduce_(wire, "sum")

        def finish() -> None:
            with self._explained("all_reduce"):
                wait()
            if divisor != 1:
                tensors.scale_(wire, 1 / divisor)
            if wire is not flat:
                tensors.copy_(flat, wire)

        return finish

    def all_gather(self, tensor: Tensor, dim: int = 0) -> Tensor:
        tensors, kernels = backend().tensors, backend().kernels
        shape = list(tensor.shape) or [1]
        dim = _checked_dim(dim, len(shape))
        flat = self._for_the_wire(tensor)
        if self._transport and flat.shape[0]:
            with self._explained("all_gather"):
                flat = self._transport.all_gather(flat)
        if dim == 0:
            joined = kernels.reshape(flat, [self.size * shape[0], *shape[1:]])
        else:
            parts = [tensors.view(flat, n * math.prod(shape), shape) for n in range(self.size)]
            joined = kernels.concat(parts, dim)
        return tensors.cast(joined, tensors.dtype(tensor))

    def reduce_scatter(self, tensor: Tensor, dim: int = 0) -> Tensor:
        dim = _checked_dim(dim, tensor.ndim)
        share = self._share(tensor, dim)
        # gloo's reduce-scatter is slower than its all-reduce, and Paddle's gloo has none.
        total = self.all_reduce(tensor)
        own = backend().kernels.narrow(total, dim, self.rank * share, share)
        return backend().tensors.clone(own)

    def all_to_all(self, tensor: Tensor) -> Tensor:
        self._share(tensor, _checked_dim(0, tensor.ndim))
        flat = self._for_the_wire(tensor)
        if self._transport and flat.shape[0]:
            with self._explained("all_to_all"):
                native = self._transport.all_to_all(flat)
            flat = self._all_to_all_by_sends(flat) if native is None else native
        return _like(flat, tensor)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        check_choice("source", source, range(self.size))
        flat = self._for_the_wire(tensor)
        if self._transport and flat.shape[0]:
            with self._explained("broadcast"):
                self._transport.broadcast_(flat, source)
        return _like(flat, tensor)

    def send(self, tensor: Tensor, target: int) -> None:
        transport, flat = self._towards(target), self._for_the_wire(tensor)
        if flat.shape[0]:
            with self._explained("send"):
                transport.send(flat, target)

    def receive(self, shape: Shape, dtype: str, source: int) -> Tensor:
        tensors, transport = backend().tensors, self._towards(source)
        flat = tensors.full([math.prod(shape)], 0, self._wire_dtype(dtype), self._device)
        if flat.shape[0]:
            with self._explained("receive"):
                transport.receive_(flat, source)
        return tensors.cast(backend().kernels.reshape(flat, shape), dtype)

    def barrier(self) -> None:
        tensors = backend().tensors
        tensors.to_numpy(self.all_reduce(tensors.full([1], 0, "float32", self._device)))

    def _share(self, tensor: Tensor, dim: int) -> int:
        share, rest = divmod(tensor.shape[dim], self.size)
        if rest:
            raise SetupError(
                f"Cannot scatter dimension {dim} of shape {tuple(tensor.shape)} evenly over "
                f"{self.size} ranks."
            )
        return share

    def _all_to_all_by_sends(self, flat: Tensor) -> Tensor:
        tensors, share = backend().tensors, flat.shape[0] // self.size
        outgoing = [tensors.view(flat, rank * share, [share]) for rank in range(self.size)]
        incoming = list(outgoing)
        # One order of the pairs for everyone, so that no two ranks wait for each other.
        for source, target in itertools.permutations(range(self.size), 2):
            if source == self.rank:
                self.send(outgoing[target], target)
            elif target == self.rank:
                incoming[source] = self.receive([share], tensors.dtype(flat), source)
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
        with self._explained("all_reduce"):
            self._transport.all_reduce_(flat, "max")()
        if dtype not in FLOAT_DTYPES:
            return flat
        nan = tensors.full([count], math.nan, dtype, tensors.device(flat))
        return kernels.where(flat[count:] > 0, nan, flat[:count])

    def _towards(self, peer: int) -> Transport:
        check_choice("The other rank", peer, (n for n in range(self.size) if n != self.rank))
        assert self._transport is not None
        return self._transport

    def _wire_dtype(self, dtype: str) -> str:
        is_carried = self._transport is None or dtype in self._transport.dtypes
        return dtype if is_carried else _arithmetic_dtype(dtype)

    def _for_the_wire(self, tensor: Tensor) -> Tensor:
        return _flat_copy(tensor, self._wire_dtype(backend().tensors.dtype(tensor)))

    @contextlib.contextmanager
    def _explained(self, operation: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, OSError) as error:
            time.sleep(_HEAD_START_SECONDS)
            raise CollectiveError(
                f"Rank {self.ranks[self.rank]} failed in {operation} over ranks {self.ranks}. "
                f"{UNEVEN_RANKS}"
            ) from error


def _arithmetic_dtype(dtype: str) -> str:
    """A dtype that holds every value of `dtype`, and that every transport reduces rightly."""
    if dtype in HALF_DTYPES:
        return "float32"
    return dtype if dtype in ("float32", "float64", "int64") else "int32"


def _flat_copy(tensor: Tensor, dtype: str) -> Tensor:
    tensors = backend().tensors
    copy = tensors.cast(tensors.clone(tensor), dtype)
    return backend().kernels.reshape(copy, [math.prod(tensor.shape)])


def _like(flat: Tensor, model: Tensor) -> Tensor:
    tensors = backend().tensors
    return tensors.cast(backend().kernels.reshape(flat, model.shape), tensors.dtype(model))


def _checked_dim(dim: int, ndim: int) -> int:
    check_choice("dim", dim, range(-ndim, ndim))
    return dim % ndim
