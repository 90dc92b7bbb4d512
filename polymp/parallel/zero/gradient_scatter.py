"""Summing stage 3's gradients a block at a time, while the backward pass goes on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from polymp.distributed.group import share_of
from polymp.interfaces.runtime import Wait
from polymp.interfaces.types import Tensor
from polymp.native.arrays import numel
from polymp.numerics.policy import upcast
from polymp.parallel.summation import Summation
from polymp.parallel.zero.shards import CALL_ELEMENTS, ShardedWeight, padded
from polymp.registry import backend


class Scatterer:
    """Turns whole weights' gradients into their shards'. Ranks must give them in one order."""

    def __init__(self, summation: Summation) -> None:
        self._summation, self._group = summation, summation.group
        self._counts, self._may_defer = True, False
        self._waiting: list[tuple[ShardedWeight, Tensor]] = []
        self._in_flight: tuple[list[ShardedWeight], Tensor, Wait] | None = None

    @contextlib.contextmanager
    def one_pass(self, counts: bool) -> Iterator[None]:
        """Enclose a backward pass, after which each shard has its gradient."""
        self._counts, self._may_defer = counts, self._summation.is_elementwise
        try:
            yield
            self._send()
            self._collect()
        finally:
            self._may_defer = False
            self._waiting.clear()

    def cancel(self) -> None:
        """Drop the sum that a failed pass has left on its way."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            in_flight[2]()

    def scatter(self, weight: ShardedWeight, gradient: Tensor) -> Tensor | None:
        """Return the shard's gradient, or None if that will be added to its `.grad` later."""
        tensors = backend().tensors
        if not self._may_defer or backend().autograd.may_have_hooks(weight.shard):
            flat = padded(upcast(gradient), self._group.size)
            self._start_sum_(flat)()
            return tensors.cast(tensors.clone(self._own(flat)), tensors.dtype(weight.shard))
        is_full = sum(each.size for each, _ in self._waiting) + weight.size > CALL_ELEMENTS
        if is_full or (self._waiting and self._waiting[-1][0].block != weight.block):
            self._send()
        self._waiting.append((weight, gradient))
        return None

    def _send(self) -> None:
        """Start summing the waiting gradients, laid out with a row for each rank's shards."""
        if not self._waiting:
            return
        self._collect()
        tensors, kernels, ranks = backend().tensors, backend().kernels, self._group.size
        weights = [weight for weight, _ in self._waiting]
        end = sum(numel(each.shard) for each in weights)
        flat = tensors.full([ranks * end], 0, "float32", self._group.device)
        rows = tensors.view(flat, 0, [ranks, end])
        while self._waiting:
            weight, gradient = self._waiting.pop()
            end -= (length := numel(weight.shard))
            even = padded(gradient, ranks) if weight.size % ranks else gradient
            tensors.copy_(kernels.narrow(rows, 1, end, length), kernels.reshape(even, [ranks, -1]))
        self._in_flight = weights, flat, self._start_sum_(flat)

    def _collect(self) -> None:
        if self._in_flight is None:
            return
        (weights, flat, wait), self._in_flight = self._in_flight, None
        wait()
        tensors, autograd = backend().tensors, backend().autograd
        own, start = self._own(flat), 0
        for weight in weights:
            term = tensors.view(own, start, weight.shard.shape)
            start += numel(term)
            if (gradient := autograd.grad(weight.shard)) is None:
                autograd.set_grad(weight.shard, tensors.clone(term))
            else:
                tensors.add_(gradient, term)

    def _start_sum_(self, flat: Tensor) -> Wait:
        if not self._counts:
            backend().tensors.zero_(flat)
        return self._summation.start_(flat, flat.shape)

    def _own(self, flat: Tensor) -> Tensor:
        return share_of(flat, self._group.rank, self._group.size)
