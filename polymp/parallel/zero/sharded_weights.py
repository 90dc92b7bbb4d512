"""Stage 3: each parameter is a flat shard, and is whole only while something reads it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from polymp.distributed.group import share_of
from polymp.distributed.messages import all_gather_json
from polymp.errors import SetupError
from polymp.interfaces.types import Module, Tensor
from polymp.native import walking
from polymp.native.arrays import is_floating, nbytes, numel
from polymp.native.patching import Patches
from polymp.native.replicas import fingerprint
from polymp.numerics.policy import watching_casts
from polymp.parallel.max_norm import limited_table, merge_rows_
from polymp.parallel.stages import Stages
from polymp.parallel.summation import Summation
from polymp.parallel.zero.loans import Loans
from polymp.parallel.zero.stage import ParameterShard, ZeroStage, whole_shards
from polymp.registry import backend

# A weight and a bias, each as gathered and as rounded.
_WEIGHTS_TRACKED = 4


@dataclass(frozen=True, eq=False)
class _Whole:
    """A gathered weight, or a cast of one, and a function that gives its values again."""

    tensor: Tensor
    remake: Callable[[], Tensor]


class ShardedWeights(ZeroStage):
    """Gathers a weight whenever a layer reads it, and reduce-scatters its gradient.

    Where autograd would save the whole weight for the backward pass, it saves a function that
    gathers it again. Every data rank must therefore read the same weights in the same order.
    """

    shards_weights = True

    def __init__(self, trainable: Sequence[Tensor], stages: Stages, summation: Summation) -> None:
        self._trainable, self._summation, self._group = trainable, summation, summation.group
        tensors, group = backend().tensors, summation.group
        slots = [
            slot
            for slot in stages.slots
            if slot.is_parameter and is_floating(slot.tensor) and stages.is_own(slot.tensor)
            if math.prod(stages.shapes[slot.name])
        ]
        self._owners = list({id(slot.owner): slot.owner for slot in slots}.values())
        self._parameters = [slot.tensor for slot in walking.distinct(slots)]
        self._shapes = {id(slot.tensor): stages.shapes[slot.name] for slot in slots}
        self._numbers = {id(each): number for number, each in enumerate(self._parameters)}
        # Holding these keeps their addresses from being reused, by which they are recognised.
        self._recent: deque[_Whole] = deque(maxlen=_WEIGHTS_TRACKED)
        self._block: list[_Whole] = []
        """The weights of the compiled layer that is running."""
        self._loans, self._counts = Loans(group.rank, self.whole, self._scatter), True
        self._order: list[int] = []
        """Which weights this rank has gathered, and in which order."""
        for owner in self._owners:
            walking.mark_sharded(owner)
        for parameter in self._parameters:
            backend().autograd.set_grad(parameter, None)
            # After a change of the model, most are shards already.
            if tuple(parameter.shape) == self._shapes[id(parameter)]:
                tensors.set_storage_(parameter, self._own_part(self._padded(parameter)))

    def patch(self, patches: Patches) -> None:
        for owner in self._owners:
            patches.convert_parameters(owner, self._read, listed=True)
            if walking.is_callable(owner):
                patches.wrap(owner, functools.partial(self._run_layer, owner), transparent=True)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._order.clear()
        try:
            with watching_casts(self._on_cast):
                yield
            self._let_go()
        finally:
            self._recent.clear()
            self._loans.cancel_all()
        if len(set(all_gather_json(fingerprint(self._order), self._group))) > 1:
            raise SetupError(
                "The data ranks used different weights, or the same in another order, so ZeRO 3 "
                "has mixed up their shards. Make every rank run the same layers, or use zero=2."
            )

    def forward(self) -> contextlib.AbstractContextManager[object]:
        self._let_go()  # passes must not share a node of the autograd graph
        autograd = backend().autograd
        if not autograd.saving_contexts_nest:  # `_run_layer` enters it for each layer instead
            return contextlib.nullcontext()
        return autograd.saving_with(self._pack)

    @contextlib.contextmanager
    def gathered_together(self, tensors: list[Tensor]) -> Iterator[list[Tensor]]:
        # The backward pass gathers them again all at once, and in this order: the order in which
        # compiled code unpacks them may differ between ranks that have batches of other shapes.
        sharded = {id(each): each for each in tensors if id(each) in self._shapes}
        regather = functools.cache(lambda: {key: self.whole(p) for key, p in sharded.items()})
        whole = {key: self._read(parameter) for key, parameter in sharded.items()}
        self._recent.clear()
        self._block = [
            _Whole(tensor, functools.partial(lambda key: regather()[key], key))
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
        self._let_go()
        run()
        self._let_go()

    def finish(self) -> list[ParameterShard]:
        shards = whole_shards(self._trainable)
        self.gradient_bytes = sum(nbytes(each.gradient) for each in shards)
        return shards

    def end(self) -> None:
        for parameter in self._parameters:
            backend().autograd.set_grad(parameter, None)

    def whole(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._shapes:
            return tensor
        self._order.append(self._numbers[id(tensor)])
        tensors, shape = backend().tensors, self._shapes[id(tensor)]
        flat = self._group.all_gather(tensor)
        unpadded = tensors.view(flat, 0, shape)
        return unpadded if numel(flat) == numel(unpadded) else tensors.clone(unpadded)

    def offset_in_whole(self, tensor: Tensor) -> int | None:
        return self._group.rank * numel(tensor) if id(tensor) in self._shapes else None

    def spans(self) -> dict[int, range]:
        rank = self._group.rank
        return {id(p): range(rank * numel(p), (rank + 1) * numel(p)) for p in self._parameters}

    def _run_layer(
        self, layer: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        autograd = backend().autograd
        packs = not (autograd.saving_contexts_nest or backend().modules.children(layer))
        with autograd.saving_with(self._pack) if packs else contextlib.nullcontext():
            result = forward(*args, **kwargs)
        if (table := limited_table(layer)) is not None:
            merge_rows_(self._read(table), self._group)
        self._loans.settle()
        return result

    def _let_go(self) -> None:
        self._recent.clear()
        self._loans.end_all()

    def _read(self, parameter: Tensor) -> Tensor:
        if id(parameter) not in self._shapes:
            return parameter
        whole = self._loans.lend(parameter)
        if not (self._recent and self._recent[-1].tensor is whole):
            self._recent.append(_Whole(whole, functools.partial(self.whole, parameter)))
        return whole

    def _scatter(self, gradient: Tensor) -> Tensor:
        self._loans.settle()  # a nested backward pass must not meet this node again
        flat = self._padded(gradient)
        if not self._counts:
            backend().tensors.zero_(flat)
        self._summation.start_(flat, flat.shape)()
        return self._own_part(flat)

    def _own_part(self, padded: Tensor) -> Tensor:
        return backend().tensors.clone(share_of(padded, self._group.rank, self._group.size))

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
            self._recent.append(_Whole(result, lambda: cast(remake())))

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
        # Paddle's reentrant checkpointing gives an input a gradient only if this copy wants one.
        backend().autograd.set_requires_grad(kept, backend().autograd.requires_grad(saved))
        return lambda: kept
