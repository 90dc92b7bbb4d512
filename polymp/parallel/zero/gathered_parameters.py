"""The whole weights that a model's own code has read under ZeRO 3, and may write to.

Each stays whole until the layer that read it returns. This rank's part of it then goes back to the
shard, since a write through `.data` leaves no other trace.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.native.arrays import numel
from polymp.numerics.policy import upcast
from polymp.registry import backend


class GatheredParameters:
    """`with_gradient(shard, whole)` makes a whole weight's gradient go to its shard."""

    def __init__(
        self,
        rank: int,
        gather: Callable[[Tensor], Tensor],
        with_gradient: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        self._rank, self._gather, self._with_gradient = rank, gather, with_gradient
        self._open: dict[int, _Gathered] = {}
        self._depth = 0
        """How many layers are running."""

    def unshard(self, shard: Tensor) -> Tensor:
        """Return the whole weight, whose gradient goes to the shard."""
        autograd, earlier = backend().autograd, self._open.get(id(shard))
        differentiates = autograd.is_recording() and autograd.requires_grad(shard)
        # A read under no_grad must not stand in for one that needs a gradient.
        if earlier and earlier.is_fresh and earlier.is_differentiable >= differentiates:
            return earlier.whole
        if earlier:  # in the same memory, since the code that read it first may still hold it
            earlier.write_back()
            whole = autograd.detach(earlier.whole)
            backend().tensors.copy_(whole, self._gather(shard))
        else:
            whole = self._gather(shard)
        if differentiates:
            whole = self._with_gradient(shard, whole)
        depth = earlier.depth if earlier else self._depth
        self._open[id(shard)] = _Gathered(shard, self._rank, whole, differentiates, depth)
        return whole

    @contextlib.contextmanager
    def layer_call(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
            self.reshard()
        finally:
            self._depth -= 1

    def reshard(self) -> None:
        """Let go of what the running layer has read, or of everything if none is running."""
        for key, each in list(self._open.items()):
            if each.depth >= self._depth:
                self._open.pop(key).write_back()
        self.expire()

    def expire(self) -> None:
        """Have any later read gather its weight again."""
        for each in self._open.values():
            each.is_fresh = False

    def discard(self) -> None:
        self._open.clear()


class _Gathered:
    def __init__(
        self, shard: Tensor, rank: int, whole: Tensor, is_differentiable: bool, depth: int
    ) -> None:
        self.whole, self.is_differentiable, self.depth = whole, is_differentiable, depth
        self.is_fresh = True
        self._shape, self._start = tuple(whole.shape), rank * numel(shard)
        self._length = max(min(numel(shard), numel(whole) - self._start), 0)
        self._shard, self._before = shard, backend().tensors.clone(shard)

    def write_back(self) -> None:
        """Copy only the elements that have changed, since the shard itself may have, too."""
        tensors, whole = backend().tensors, self.whole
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
