"""The casts around each layer of a model, and of the weights that it reads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from polymp.interfaces.modules import PortableLayer
from polymp.interfaces.types import Module, Tensor
from polymp.native import walking
from polymp.native.patching import Patches, substituted
from polymp.native.walking import Slot
from polymp.numerics.masks import downcast_keeping_masks
from polymp.numerics.policy import Policy, precision_context, report_cast, upcast
from polymp.precision import layer_kinds as kinds
from polymp.precision.fp8.linear import Fp8Linears
from polymp.precision.weight_copies import WeightCopies
from polymp.registry import backend
from polymp.support.tree import tree_map


class LayerCasts:
    """Declares to `patches` how each layer of its model follows the policy."""

    def __init__(
        self, patches: Patches, policy: Policy, kept: Collection[Module], fp8: Fp8Linears | None
    ) -> None:
        self._patches, self._policy, self._fp8 = patches, policy, fp8
        self._kept = set(map(id, kept))
        self._all_half: dict[int, bool] = {}
        self._round = functools.partial(downcast_keeping_masks, policy)
        self._in_fp32 = replace(policy, dtype="float32", fp8=None)
        self.weights = WeightCopies(patches)
        self.policies: dict[int, Policy] = {}
        """The policy inside each layer, by the layer's `id`."""

    def declare(self, layer: Module, rounds_inputs: bool = True) -> bool:
        """Cast a layer and those inside it. Returns whether all of them run in half precision."""
        if id(layer) not in self._all_half:
            is_fp32 = id(layer) in self._kept or kinds.is_norm(layer)
            if is_fp32:
                self._declare_fp32(layer)
            self._all_half[id(layer)] = not is_fp32 and self._declare_half(layer, rounds_inputs)
        return self._all_half[id(layer)]

    def _declare_fp32(self, layer: Module) -> None:
        self._patches.wrap(layer, functools.partial(_run_in_fp32, kinds.half_buffers(layer)))
        for inner in walking.distinct_layers(layer):
            if id(inner) not in self.policies:
                self.policies[id(inner)] = self._in_fp32
                self.weights.declare(inner, _widen, kinds.parameter_names(inner, only_half=True))

    def _declare_half(self, layer: Module, rounds_inputs: bool) -> bool:
        policy, patches = self._policy, self._patches
        self.policies[id(layer)] = policy
        all_half = all([self.declare(child) for child in kinds.children(layer)])  # noqa: C419
        half_weights = kinds.parameter_names(layer, only_half=True)
        if not policy.is_half or (self._fp8 and layer in self._fp8):
            self.weights.declare(layer, _widen, half_weights)
            self._declare_parametrizations(layer)
            if self._fp8:
                self._fp8.patch(layer, patches)
        elif isinstance(layer, PortableLayer):
            self.weights.declare(layer, policy.downcast, half_weights)
            self._declare_parametrizations(layer)
        else:
            # A weight that is computed from others is computed in fp32, and rounded afterwards.
            hooked, names = kinds.hooked_weights(layer), kinds.parameter_names(layer)
            self.weights.declare(layer, _widen, hooked.keys() & half_weights)
            self.weights.declare(layer, policy.downcast, set(names) - hooked.keys())
            is_parametrized = self._declare_parametrizations(layer)
            # Rounding its inputs and its result would undo an fp32 layer inside it.
            if all_half and (names or is_parametrized):
                patches.wrap(layer, self._half_wrapper(layer, hooked.values(), rounds_inputs))
        return all_half

    def _declare_parametrizations(self, layer: Module) -> bool:
        for hook in kinds.weight_hooks(layer):  # a card's autocast would round its products
            self._patches.wrap(hook, functools.partial(_run_in_fp32, ()), "compute_weight")
        found = kinds.parametrizations(layer)
        for each in found:
            self._declare_fp32(each)
            self._patches.wrap(each, lambda compute: self._policy.downcast(compute()))
        return bool(found)

    def _half_wrapper(
        self, layer: Module, hooked: Collection[Slot], rounds_inputs: bool
    ) -> Callable[..., Any]:
        downcast, computed = self._policy.downcast, list({s.key: s for s in hooked}.values())
        is_product, is_stock = kinds.is_product(layer), kinds.is_frameworks(layer)
        is_operand = is_product and (is_stock or layer is not self._patches.model)
        is_bag = kinds.is_frameworks(layer, "EmbeddingBag")

        def run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            # The lone input of a product is no mask, and looking for one takes time.
            is_plain = is_operand and len(args) + len(kwargs) == 1
            convert = downcast if is_plain else self._round
            if is_bag:  # it reads its table in fp32, and its factors must match
                args, kwargs = tree_map(upcast, (args, kwargs))
            elif rounds_inputs or is_operand:
                args, kwargs = tree_map(convert, (args, kwargs))
            if not computed:
                return tree_map(convert, forward(*args, **kwargs))
            with substituted((slot, downcast(slot.tensor)) for slot in computed):
                return tree_map(convert, forward(*args, **kwargs))

        return run


def widen_inputs(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map(upcast, (args, kwargs))
    return forward(*args, **kwargs)


def _widen(weight: Tensor) -> Tensor:
    wide = upcast(weight)
    report_cast(weight, wide, upcast)
    return wide


def _run_in_fp32(
    half_buffers: Sequence[Slot], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A layer that was cast to half precision as a whole runs on fp32 copies of its statistics."""
    copies = [(slot, slot.tensor, upcast(slot.tensor)) for slot in half_buffers]
    for slot, _, wide in copies:
        slot.table[slot.key] = wide
    try:
        with precision_context(None):
            return widen_inputs(forward, *args, **kwargs)
    finally:
        for slot, buffer, wide in copies:
            if slot.tensor is wide and wide is not buffer:  # unless the layer has replaced it
                slot.table[slot.key] = buffer
                if slot.owner.training:
                    backend().tensors.copy_(buffer, wide)
