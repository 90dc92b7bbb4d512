"""Making a model follow a precision policy."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, cast

from polymp.errors import SetupError, check_choice
from polymp.interfaces.precision import LayerChoice
from polymp.interfaces.types import Module
from polymp.native import selecting, walking
from polymp.native.arrays import is_floating
from polymp.native.patching import Patches
from polymp.numerics.fp8_recipe import FP8
from polymp.numerics.masks import downcast_keeping_masks, fit_masks
from polymp.numerics.policy import Policy, finding_policy_with, upcast
from polymp.precision import layer_kinds
from polymp.precision.fp8.choice import attach_records, choose
from polymp.precision.fp8.linear import Fp8Linears
from polymp.precision.layer_casts import LayerCasts, widen_inputs
from polymp.precision.recomputed import policy_of_caller
from polymp.precision.weight_copies import WeightCopies
from polymp.registry import backend
from polymp.support.listing import abridged
from polymp.support.tree import tree_map


class Casting:
    """The casts that make a model follow a precision policy.

    polymp's own layers cast for themselves inside `precision_context(policy)`. Native layers need
    the changes that `patch` declares, and so do weights that are stored in half precision. FP8
    linears get their scaling records at once, and keep them.
    """

    def __init__(
        self,
        model: Module,
        policy: Policy,
        keep_fp32: LayerChoice | Iterable[LayerChoice] = (),
        fp32_outputs: bool = True,
        recipe: FP8 | None = None,
        fresh_records: bool = False,
        cast_inputs: bool = True,
    ) -> None:
        if recipe is not None and not (isinstance(recipe, FP8) and policy.fp8):
            raise SetupError(f'fp8 is {recipe!r}; it takes a polymp.FP8, with precision "fp8".')
        check_choice("cast_inputs", cast_inputs, (False, True))
        self.model, self.policy, self._recipe = model, policy, recipe or FP8()
        self._fp32_outputs, self._cast_inputs = fp32_outputs, cast_inputs
        is_one = isinstance(keep_fp32, (str, type, backend().modules.base))
        choices = list(cast(Iterable[LayerChoice], [keep_fp32] if is_one else keep_fp32))
        kept = list(selecting.select(model, choices, "keep_fp32").values())
        self._keep_fp32 = [*choices, *kept]  # a layer stays in fp32 under another name too
        self._policies: dict[int, Policy] = {}
        self.fp8: Fp8Linears | None = None
        if policy.fp8:
            linears = attach_records(model, self._recipe, kept, fresh_records)
            self.fp8 = Fp8Linears(linears, policy)

    def patch(self, patches: Patches) -> None:
        """Declare the backend's stand-ins for native layers, and around them the casts."""
        policy, layers = self.policy, walking.distinct_layers(self.model)
        for layer in layers:
            if stand_in := backend().modules.stand_in(layer):
                if stand_in.wrapper:
                    patches.wrap(layer, stand_in.wrapper)
                for attribute, value in stand_in.attributes.items():
                    patches.override(layer, attribute, value)
        has_half = any(layer_kinds.parameter_names(layer, only_half=True) for layer in layers)
        if not (policy.is_half or has_half):
            return
        kept = self._kept_in_fp32()
        self._follow_linears(kept)
        casts = LayerCasts(patches, policy, kept, self.fp8)
        all_half = casts.declare(self.model, rounds_inputs=self._cast_inputs)
        self._policies = casts.policies
        if has_half and (policy.emulated or not policy.is_half):
            # The model may make tensors in its weights' dtype, but here all arithmetic is fp32.
            for layer in filter(walking.is_callable, layers[1:]):
                patches.wrap(layer, widen_inputs, transparent=True)
        finder = functools.partial(policy_of_caller, casts.policies, policy, patches.only_if)
        patches.hold(functools.partial(finding_policy_with, finder))
        rounds = all_half and policy.is_half
        convert = functools.partial(downcast_keeping_masks, policy) if rounds else self._unrounded
        run = functools.partial(self._run_model, convert, casts.weights)
        patches.wrap(self.model, run, transparent=True)

    def rounds_operands_of(self, layer: Module) -> bool:
        """Whether the layer's products run in half precision. Ask after `patch`."""
        policy = self._policies.get(id(layer))
        return bool(policy and policy.is_half and not (self.fp8 and layer in self.fp8))

    def convert_outputs(self, outputs: Any) -> Any:
        """Give the floating tensors in a result the dtype that the model's outputs should have."""
        if not self.policy.is_half:
            return outputs
        return tree_map(upcast if self._fp32_outputs else self._to_half, outputs)

    def _kept_in_fp32(self) -> list[Module]:
        """The layers that `keep_fp32` means now, when some may have been replaced or removed."""
        kept: list[Module] = []
        for choice in self._keep_fp32:
            with contextlib.suppress(SetupError):
                kept += selecting.select(self.model, choice, "keep_fp32").values()
        return kept

    def _follow_linears(self, kept: list[Module]) -> None:
        """Run linears in FP8 that have joined the model since, or refuse."""
        if not self.fp8:
            return
        chosen = choose(self.model, self._recipe, kept)
        if new := [name for name, layer in chosen.items() if layer not in self.fp8]:
            if any(records["input"].buffers for records in self.fp8.records.values()):
                raise SetupError(
                    f"{abridged(new)} would run in FP8, but came after the model's ScalingState "
                    "was filled. Change the model first, and then wrap and register it."
                )
            self.fp8 = Fp8Linears(attach_records(self.model, self._recipe, kept), self.policy)

    def _run_model(
        self,
        convert: Callable[[Any], Any],
        weights: WeightCopies,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._cast_inputs:
            args, kwargs = tree_map(convert, (args, kwargs))
        outputs = forward(*args, **kwargs)
        weights.settle()
        return self.convert_outputs(outputs)

    def _unrounded(self, value: Any) -> Any:
        """An input that may reach an fp32 layer. Each layer in half precision rounds its own."""
        tensors, native = backend().tensors, None if self.policy.emulated else self.policy.dtype
        if not is_floating(value) or tensors.dtype(value) == native:
            return value
        if not tensors.is_dense(value):  # autocast leaves sparse products alone
            return self.policy.downcast(value)
        if native == "bfloat16":  # for the sake of the framework's autocast, at almost no loss
            value = fit_masks(native, value)
        elif tensors.dtype(value) == "float64":
            value = fit_masks("float32", value)
        return tensors.cast(value, "float32")

    def _to_half(self, value: Any) -> Any:
        dtype = self.policy.dtype
        return (
            backend().tensors.cast(fit_masks(dtype, value), dtype) if is_floating(value) else value
        )
