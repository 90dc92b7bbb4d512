"""Stage 3: each parameter is a flat shard, and is whole only while something reads it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from polymp import nn
from polymp.distributed.messages import all_gather_json
from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.native import walking
from polymp.native.arrays import is_floating, nbytes, numel
from polymp.native.patching import Patches
from polymp.native.replicas import fingerprint
from polymp.native.roles import LayerRole, Roles
from polymp.numerics.policy import active_policy, watching_casts
from polymp.parallel.max_norm import merge_rows_
from polymp.parallel.stages import Stages
from polymp.parallel.summation import Summation
from polymp.parallel.zero.gathered_parameters import GatheredParameters
from polymp.parallel.zero.gathering import Gatherer
from polymp.parallel.zero.gradient_scatter import Scatterer
from polymp.parallel.zero.shards import ShardedWeight, own_shard
from polymp.parallel.zero.stage import ParameterShard, ZeroStage, whole_shards
from polymp.registry import backend

# A weight and a bias, each as gathered and as rounded.
_WEIGHTS_TRACKED = 4


@dataclass(frozen=True, eq=False)
class _Whole:
    """A gathered weight, or a cast of one, and a function that gives its values again."""

    tensor: Tensor
    remake: Callable[[], Tensor]
    parameter: Tensor | None = None
    """The shard that it was gathered from, unless it is a cast."""

    @functools.cached_property
    def size(self) -> int:
        return numel(self.tensor)


class ShardedWeights(ZeroStage):
    """Gathers a weight whenever a layer reads it, and reduce-scatters its gradient.

    Where autograd would save the whole weight for the backward pass, it saves a function that
    gathers it again. Every data rank must therefore read the same weights in the same order.
    """

    shards_weights = True

    def __init__(
        self,
        trainable: Sequence[Tensor],
        roles: Roles,
        stages: Stages,
        summation: Summation,
        has_user_code: bool,
    ) -> None:
        self._trainable, self._roles, self._group = trainable, roles, summation.group
        tensors, group = backend().tensors, summation.group
        slots = [
            slot
            for slot in stages.slots
            if slot.is_parameter and is_floating(slot.tensor) and stages.is_own(slot.tensor)
            if math.prod(stages.shapes[slot.name])
        ]
        self._owners = list({id(slot.owner): slot.owner for slot in slots}.values())
        self._weights = {
            id(each.tensor): ShardedWeight(
                number,
                each.tensor,
                stages.shapes[each.name],
                roles[each.owner].block or roles[each.owner].name,
            )
            for number, each in enumerate(walking.distinct(slots))
        }
        self._gatherer = Gatherer(list(self._weights.values()), group, has_user_code)
        self._scatterer = Scatterer(summation)
        # Holding these keeps their addresses from being reused, by which they are recognised.
        self._recent: deque[_Whole] = deque(maxlen=_WEIGHTS_TRACKED)
        self._block: list[_Whole] = []
        """The weights of the compiled layer that is running."""
        self._gathered = GatheredParameters(group.rank, self._gather_for_model, self._with_gradient)
        self._exposed: set[int] = set()
        """The `id` of each parameter that the model's own code may have changed in this pass."""
        self._product: LayerRole | None = None
        """The layer that is running, if it only multiplies by its weights."""
        self._is_in_backward = False
        for owner in self._owners:
            walking.mark_sharded(owner)
        for weight in self._weights.values():
            backend().autograd.set_grad(weight.shard, None)
            # After a change of the model, most are shards already.
            if tuple(weight.shard.shape) == weight.shape:
                tensors.set_storage_(weight.shard, own_shard(weight.shard, group))

    def patch_parameters(self, patches: Patches) -> None:
        for owner in self._owners:
            patches.convert_parameters(owner, self._read, listed=True)

    def patch_calls(self, patches: Patches) -> None:
        for row in self._roles:
            may_read = row.author == "user" or walking.is_sharded(row.layer)
            if may_read and walking.is_callable(row.layer):
                run = self._run_product if row.only_multiplies else self._run_layer
                patches.wrap(row.layer, functools.partial(run, row), transparent=True)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._scatterer.cancel()
        self._gatherer.begin()
        try:
            with watching_casts(self._on_cast):
                yield
            self._let_go()
        finally:
            self._recent.clear()
            self._gathered.discard()
        self._gatherer.finish()
        own = [
            fingerprint(self._gatherer.order),
            self._gatherer.saw_writes,
            self._gatherer.was_overtaken(),
        ]
        orders, saw_writes, overtaken = zip(*all_gather_json(own, self._group), strict=True)
        if len(set(orders)) > 1:
            raise SetupError(
                "The data ranks used different weights, or the same in another order, so ZeRO 3 "
                "has mixed up their shards. Make every rank run the same layers, or use zero=2."
            )
        self._gatherer.end(any(saw_writes + overtaken))
        if any(overtaken):
            raise SetupError(
                "The model wrote to a weight, through a reference that it had kept, after ZeRO 3 "
                "had prefetched it. The step was not applied. Take the weight from its layer."
            )

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        self._let_go()  # passes must not share a node of the autograd graph
        autograd = backend().autograd
        with (
            self._gatherer.one_pass("forward" if autograd.is_recording() else "evaluation"),
            # If they do not nest, `_run_layer` enters it for each layer instead.
            autograd.saving_with(self._pack)
            if autograd.saving_contexts_nest
            else contextlib.nullcontext(),
        ):
            yield

    @contextlib.contextmanager
    def gathered_together(
        self, tensors: list[Tensor], rounded: Mapping[int, str]
    ) -> Iterator[list[Tensor]]:
        # The backward pass gathers them again all at once, and in this order: the order in which
        # compiled code unpacks them may differ between ranks that have batches of other shapes.
        sharded = {id(each): each for each in tensors if id(each) in self._weights}
        regather = functools.cache(
            lambda: {key: self._gather(p, rounded.get(key)) for key, p in sharded.items()}
        )
        with self._gathered.layer_call():
            whole = {
                key: self._with_gradient(parameter, self._gather(parameter, rounded[key]))
                if key in rounded and key not in self._exposed
                else self._read(parameter)
                for key, parameter in sharded.items()
            }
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
        self._let_go()
        self._is_in_backward = True
        try:
            with self._gatherer.one_pass("backward"), self._scatterer.one_pass(counts):
                run()
        finally:
            self._is_in_backward = False
        self._let_go()

    def finish(self) -> list[ParameterShard]:
        shards = whole_shards(self._trainable)
        self.gradient_bytes = sum(nbytes(each.gradient) for each in shards)
        return shards

    def end(self) -> None:
        for weight in self._weights.values():
            backend().autograd.set_grad(weight.shard, None)

    def whole(self, tensor: Tensor) -> Tensor:
        return self._gather(tensor) if id(tensor) in self._weights else tensor

    def offset_in_whole(self, tensor: Tensor) -> int | None:
        return self._group.rank * numel(tensor) if id(tensor) in self._weights else None

    def spans(self) -> dict[int, range]:
        rank, lengths = self._group.rank, {k: numel(w.shard) for k, w in self._weights.items()}
        return {key: range(rank * length, (rank + 1) * length) for key, length in lengths.items()}

    def _run_product(self, row: LayerRole, /, *args: Any, **kwargs: Any) -> Any:
        self._product = row
        try:
            return self._run_layer(row, *args, **kwargs)
        finally:
            self._product = None

    def _run_layer(
        self, row: LayerRole, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        autograd, policy = backend().autograd, active_policy()
        packs = not (autograd.saving_contexts_nest or backend().modules.children(row.layer))
        with self._gathered.layer_call(), contextlib.ExitStack() as stack:
            if packs:
                stack.enter_context(autograd.saving_with(self._pack))
            if row.is_product or (row.author == "user" and walking.is_sharded(row.layer)):
                # Autograd would keep what autocast rounds, since that cast is not reported.
                intercepts = bool(policy and policy.is_half) and not row.is_product
                stack.enter_context(backend().kernels.intercepting_products(intercepts))
            result = forward(*args, **kwargs)
            if (table := walking.limited_table(row.layer)) is not None:
                merge_rows_(self._read(table), self._group)
        return result

    def _let_go(self) -> None:
        self._recent.clear()
        self._exposed.clear()
        self._gathered.reshard()

    def _read(self, parameter: Tensor) -> Tensor:
        if id(parameter) not in self._weights:
            return parameter
        if self._product is None or id(parameter) in self._exposed:
            whole = self._gathered.unshard(parameter)
            gather = functools.partial(self._gather, parameter)
        else:  # nothing will write to it, and it may travel as rounded
            gather = functools.partial(self._gather, parameter, *_operand_dtypes(self._product))
            whole = self._with_gradient(parameter, gather())
        if not (self._recent and self._recent[-1].tensor is whole):
            self._recent.append(_Whole(whole, gather, parameter))
        return whole

    def _gather(
        self, parameter: Tensor, sent_as: str | None = None, given_as: str | None = None
    ) -> Tensor:
        dtype, is_exposed = backend().tensors.dtype(parameter), id(parameter) in self._exposed
        if dtype != "float32":  # a frozen weight in half precision, which the model's casts expect
            sent_as = given_as = None
        whole = self._gatherer.gather(self._weights[id(parameter)], sent_as or dtype, is_exposed)
        return backend().tensors.cast(whole, given_as or dtype)

    def _gather_for_model(self, parameter: Tensor) -> Tensor:
        whole = self._gather(parameter)
        self._exposed.add(id(parameter))
        return whole

    def _with_gradient(self, parameter: Tensor, whole: Tensor) -> Tensor:
        autograd = backend().autograd
        if not (autograd.is_recording() and autograd.requires_grad(parameter)):
            return whole
        values = [autograd.detach(whole)]  # given up at once, since autograd keeps the function
        scatter = functools.partial(self._scatter, self._weights[id(parameter)])
        return autograd.custom_gradient(parameter, lambda _: values.pop(), scatter)

    def _scatter(self, weight: ShardedWeight, gradient: Tensor) -> Any:
        self._gathered.expire()  # a nested backward pass must not meet this node again
        if self._is_in_backward:  # what a checkpointed function has read belongs to no layer
            self._gathered.reshard()
        with backend().kernels.intercepting_products(False):  # only for speed
            return self._scatterer.scatter(weight, gradient)

    def _on_cast(self, source: Tensor, result: Tensor, cast: Callable[[Tensor], Tensor]) -> None:
        """Track the cast of a whole weight too, since that is what a product saves."""
        if backend().runtime.is_tracing():
            return
        known = next((each for each in self._tracked() if each.tensor is source), None)
        # `known` itself would keep its tensor alive.
        remake = known.remake if known else self._remaker(source)
        if remake is None or result is source:
            return
        if (
            known
            and known.parameter is not None
            and (policy := active_policy())
            and cast == policy.downcast
        ):
            kept_as = backend().tensors.dtype(result)
            remake = functools.partial(self._gather, known.parameter, policy.dtype, kept_as)
        self._recent.append(_Whole(result, lambda: cast(remake())))

    def _remaker(self, view: Tensor) -> Callable[[], Tensor] | None:
        """If a tensor is all of a whole weight, in any arrangement, the way to gather it again."""
        tensors, size = backend().tensors, numel(view)
        for known in self._tracked():
            if size == known.size and tensors.same_memory(view, known.tensor):
                remake, view_alike = known.remake, tensors.viewer_like(view)
                return lambda: view_alike(remake())
        return None

    def _tracked(self) -> tuple[_Whole, ...]:
        return *self._recent, *self._block

    def _pack(self, saved: Tensor) -> Callable[[], Tensor]:
        """What autograd keeps in place of a tensor: for a whole weight, the way to gather it."""
        if remake := self._remaker(saved):
            return remake
        kept = backend().autograd.detach(saved)  # the tensor itself might refer back to its saver
        # Paddle's reentrant checkpointing gives an input a gradient only if this copy wants one.
        backend().autograd.set_requires_grad(kept, backend().autograd.requires_grad(saved))
        return lambda: kept


def _operand_dtypes(product: LayerRole) -> tuple[str | None, str | None]:
    """The dtypes in which a running product's weights can travel, and be given to it.

    None stands for the weight's own.
    """
    policy = active_policy()
    if not (policy and policy.is_half) or policy.fp8:
        return None, None
    # These add up or scale terms of their gradient, which must happen in float32.
    heads = nn.VocabParallelHead, nn.RewardModelLinear
    is_table = product.role == "embedding" or isinstance(product.layer, heads)
    return policy.dtype, None if policy.emulated or is_table else policy.dtype
