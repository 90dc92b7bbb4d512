"""Lending gathered weights to a model, and carrying its in-place changes back to the shards."""

from __future__ import annotations

import sys
from collections.abc import Callable

import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.native.arrays import numel
from polymp.numerics.policy import upcast
from polymp.registry import backend


class Loans:
    """The gathered weights that the model's code has read, and may still write to.

    A write through `.data` leaves no trace on a tensor. So a weight is kept until nothing else
    refers to it, and this rank's part is then compared with what it was.
    """

    def __init__(
        self,
        rank: int,
        gather: Callable[[Tensor], Tensor],
        with_gradient: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        """`with_gradient(shard, whole)` makes a whole weight's gradient go to its shard."""
        self._rank, self._gather, self._with_gradient = rank, gather, with_gradient
        self._open: dict[int, _Loan] = {}

    def lend(self, shard: Tensor) -> Tensor:
        """Return the whole weight, whose gradient goes to the shard."""
        autograd, loan = backend().autograd, self._open.get(id(shard))
        differentiates = autograd.is_recording() and autograd.requires_grad(shard)
        # A read under no_grad must not stand in for one that needs a gradient.
        if loan and loan.is_fresh and loan.is_differentiable >= differentiates:
            return loan.tensors[-1]
        if differentiates:  # or a sum over all parameters would keep them all whole
            self.settle(only_differentiable=True)
        # All ranks gather, although the garbage collector may have left only some with a loan.
        if loan := self._open.get(id(shard)):
            loan.write_back()
            whole = autograd.detach(loan.tensors[-1])
            backend().tensors.copy_(whole, self._gather(shard))
        else:
            whole = self._gather(shard)
        if differentiates:
            whole = self._with_gradient(shard, whole)
        earlier = loan.tensors if loan else []
        self._open[id(shard)] = _Loan(shard, self._rank, [*earlier, whole], differentiates)
        return whole

    def settle(self, only_differentiable: bool = False) -> None:
        """End the loans that are no longer in use. Any later read gathers its weight again."""
        for key, loan in list(self._open.items()):
            if loan.is_differentiable or not only_differentiable:
                loan.is_fresh = False
                if not loan.is_in_use():
                    self._open.pop(key).write_back()

    def end_all(self) -> None:
        while self._open:
            self._open.popitem()[1].write_back()

    def cancel_all(self) -> None:
        self._open.clear()


class _Loan:
    def __init__(
        self, shard: Tensor, rank: int, tensors: list[Tensor], is_differentiable: bool
    ) -> None:
        self.tensors = tensors
        """One for each read. They share their memory."""
        self.is_fresh, self.is_differentiable = True, is_differentiable
        self._shape, self._start = tuple(tensors[-1].shape), rank * numel(shard)
        self._length = max(min(numel(shard), numel(tensors[-1]) - self._start), 0)
        self._shard, self._before = shard, backend().tensors.clone(shard)

    def is_in_use(self) -> bool:
        return max(_references(self.tensors)) > _REFERENCES_OF_A_LIST

    def write_back(self) -> None:
        """Copy only the elements that have changed, since the shard itself may have, too."""
        tensors, whole = backend().tensors, self.tensors[-1]
        if tuple(whole.shape) != self._shape:
            raise SetupError(
                f"The model has reshaped a weight from {self._shape} to {tuple(whole.shape)} while "
                "it ran, which ZeRO 3 cannot follow. Use zero=2."
            )
        if not self._length:
            return
        packed = whole if tensors.is_contiguous(whole) else tensors.clone(whole)
        now = tensors.view(packed, self._start, [self._length])
        shard, before = (tensors.view(x, 0, [self._length]) for x in (self._shard, self._before))
        now_on_host, before_on_host = tensors.host_view(now), tensors.host_view(before)
        if now_on_host is None or before_on_host is None or np.any(now_on_host != before_on_host):
            shard_values, now, before = map(upcast, (shard, now, before))
            tensors.copy_(shard, backend().kernels.where(now == before, shard_values, now))


def _references(items: list[Tensor] | list[object]) -> list[int]:
    return [sys.getrefcount(item) for item in items]


_REFERENCES_OF_A_LIST = _references([object()])[0]
"""What `_references` gives for an object that only its list refers to."""
