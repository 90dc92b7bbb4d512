"""Stage 3: each parameter is a flat shard, and is whole only while something reads it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from polymp.interfaces.types import Shape, Tensor
from polymp.native import walking
from polymp.native.arrays import is_floating, nbytes, numel
from polymp.native.patching import Patches
from polymp.numerics.policy import watching_casts
from polymp.parallel.summation import Summation
from polymp.parallel.zero.stage import ParameterShard, ZeroStage, whole_shards
from polymp.registry import backend

# A weight and a bias, each as gathered and as rounded.
_WEIGHTS_TRACKED = 4


@dataclass(frozen=True, eq=False)
class _Whole:
    """A gathered weight, or a cast of one, and a function that gives its values again."""

    tensor: Tensor
    parameter: Tensor | None
    remake: Callable[[], Tensor]


class ShardedWeights(ZeroStage):
    """Gathers a weight whenever a layer reads it, and reduce-scatters its gradient.

    Where autograd would save the whole weight for the backward pass, it saves a function that
    gathers it again. Every data rank must therefore read the same weights in the same order.
    """

    shards_weights = True

    def __init__(self, slots: Sequence[walking.Slot], summation: Summation) -> None:
        self._summation, self._group = summation, summation.group
        group = summation.group
        slots = [slot for slot in slots if slot.is_parameter and is_floating(slot.tensor)]
        self._owners = list({id(slot.owner): slot.owner for slot in slots}.values())
        self._parameters = [slot.tensor for slot in walking.distinct(slots)]
        self._shapes = {id(each): tuple(each.shape) for each in self._parameters}
        # Holding these keeps their addresses from being reused, by which they are recognised.
        self._recent: deque[_Whole] = deque(maxlen=_WEIGHTS_TRACKED)
        self._block: list[_Whole] = []
        """The weights of the compiled layer that is running."""
        self._counts = True
        tensors = backend().tensors
        for owner in self._owners:
            walking.mark_sharded(owner)
        for parameter in self._parameters:
            rows = backend().kernels.reshape(self._padded(parameter), [group.size, -1])
            backend().autograd.set_grad(parameter, None)
            tensors.set_storage_(parameter, tensors.clone(rows[group.rank]))

    def patch(self, patches: Patches) -> None:
        for owner in self._owners:
            patches.convert_parameters(owner, self._read, listed=True)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with watching_casts(self._on_cast):
                yield
        finally:
            self._recent.clear()

    def forward(self) -> contextlib.AbstractContextManager[object]:
        self._recent.clear()  # passes must not share a node of the autograd graph
        return backend().autograd.saving_with(self._pack)

    @contextlib.contextmanager
    def gathered_together(self, tensors: list[Tensor]) -> Iterator[list[Tensor]]:
        # The backward pass gathers them again all at once, and in this order: the order in which
        # compiled code unpacks them may differ between ranks that have batches of other shapes.
        sharded = {id(each): each for each in tensors if id(each) in self._shapes}
        regather = functools.cache(lambda: {key: self.whole(p) for key, p in sharded.items()})
        whole = {key: self._gather_for_autograd(parameter) for key, parameter in sharded.items()}
        self._recent.clear()
        self._block = [
            _Whole(tensor, None, functools.partial(lambda key: regather()[key], key))
            for key, tensor in whole.items()
        ]
        try:
            yield [whole.get(id(each), each) for each in tensors]
        finally:
            self._block = []
            self._recent.clear()

    def begin(self, passes: int) -> None:
        self.end()

    def backward(self, run: Callable[[], None], counts: bool) -> None:
        self._counts = counts
        self._recent.clear()
        run()
        self._recent.clear()

    def finish(self) -> list[ParameterShard]:
        shards = whole_shards(self._parameters)
        self.gradient_bytes = sum(nbytes(each.gradient) for each in shards)
        return shards

    def end(self) -> None:
        for parameter in self._parameters:
            backend().autograd.set_grad(parameter, None)

    def whole(self, tensor: Tensor) -> Tensor:
        shape = self._shapes.get(id(tensor))
        return tensor if shape is None else self._gather(shape, tensor)

    def offset_in_whole(self, tensor: Tensor) -> int | None:
        return self._group.rank * numel(tensor) if id(tensor) in self._shapes else None

    def spans(self) -> dict[int, range]:
        rank = self._group.rank
        return {id(p): range(rank * numel(p), (rank + 1) * numel(p)) for p in self._parameters}

    def _read(self, parameter: Tensor) -> Tensor:
        if id(parameter) not in self._shapes:
            return parameter
        last, requires_grad = self._recent and self._recent[-1], backend().autograd.requires_grad
        # A read under no_grad must not stand in for one that needs a gradient.
        if last and last.parameter is parameter and requires_grad(last.tensor):
            return last.tensor
        whole = self._gather_for_autograd(parameter)
        self._recent.append(_Whole(whole, parameter, functools.partial(self.whole, parameter)))
        return whole

    def _gather_for_autograd(self, parameter: Tensor) -> Tensor:
        gather = functools.partial(self._gather, self._shapes[id(parameter)])
        return backend().autograd.custom_gradient(parameter, gather, self._scatter)

    def _gather(self, shape: Shape, shard: Tensor) -> Tensor:
        flat = self._group.all_gather(shard)
        if flat.shape[0] != math.prod(shape):
            flat = backend().tensors.clone(flat[: math.prod(shape)])
        return backend().kernels.reshape(flat, shape)

    def _scatter(self, gradient: Tensor) -> Tensor:
        flat = self._padded(gradient)
        if not self._counts:
            backend().tensors.zero_(flat)
        self._summation.start_(flat, flat.shape)()
        rows = backend().kernels.reshape(flat, [self._group.size, -1])
        return backend().tensors.clone(rows[self._group.rank])

    def _padded(self, whole: Tensor) -> Tensor:
        tensors, size = backend().tensors, numel(whole)
        like = tensors.dtype(whole), tensors.device(whole)
        flat = tensors.full([size + -size % self._group.size], 0, *like)
        tensors.copy_(tensors.view(flat, 0, whole.shape), whole)
        return flat

    def _on_cast(self, source: Tensor, result: Tensor, cast: Callable[[Tensor], Tensor]) -> None:
        """Track the cast of a whole weight too, since that is what a product saves."""
        known = next((each for each in self._tracked() if each.tensor is source), None)
        if known is not None and result is not source:
            remake = known.remake  # not `known` itself, which would keep its tensor alive
            self._recent.append(_Whole(result, None, lambda: cast(remake())))

    def _tracked(self) -> tuple[_Whole, ...]:
        return *self._recent, *self._block

    def _pack(self, saved: Tensor) -> Callable[[], Tensor]:
        """What autograd keeps in place of a tensor: for a whole weight, the way to gather it."""
        tensors = backend().tensors
        for known in self._tracked():
            if numel(saved) == numel(known.tensor) and tensors.same_memory(saved, known.tensor):
                remake, view_alike = known.remake, tensors.viewer_like(saved)
                return lambda: view_alike(remake())
        kept = backend().autograd.detach(saved)  # the tensor itself might refer back to its saver
        return lambda: kept
