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
from polymp.native.roles import IN_FP32, Roles
from polymp.numerics.fp8_recipe import FP8
from polymp.numerics.masks import downcast_keeping_masks, fit_masks
from polymp.numerics.policy import Policy, upcast
from polymp.precision import layer_casts
from polymp.precision.fp8.choice import attach_records, choose
from polymp.precision.fp8.linear import Fp8Linears
from polymp.precision.half_weights import HalfWeights, half_weight_names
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
        roles: Roles,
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
        self.model, self.policy, self._recipe = roles.model, policy, recipe or FP8()
        self._fp32_outputs, self._cast_inputs = fp32_outputs, cast_inputs
        is_one = isinstance(keep_fp32, (str, type, backend().modules.base))
        choices = list(cast(Iterable[LayerChoice], [keep_fp32] if is_one else keep_fp32))
        kept = list(selecting.select(self.model, choices, "keep_fp32").values())
        self._keep_fp32 = [*choices, *kept]  # a layer stays in fp32 under another name too
        self._resolve(roles, kept)
        self.fp8: Fp8Linears | None = None
        if policy.fp8:
            linears = attach_records(roles, self._recipe, self._in_fp32, fresh_records)
            self.fp8 = Fp8Linears(linears, policy)

    def follow_model(self) -> None:
        """Take in layers that have come or gone."""
        kept: list[Module] = []
        for choice in self._keep_fp32:
            with contextlib.suppress(SetupError):
                kept += selecting.select(self.model, choice, "keep_fp32").values()
        self._resolve(Roles(self.model), kept)
        if not self.fp8:
            return
        chosen = choose(self.roles, self._recipe, self._in_fp32)
        if new := [name for name, layer in chosen.items() if layer not in self.fp8]:
            if any(records["input"].buffers for records in self.fp8.records.values()):
                raise SetupError(
                    f"{abridged(new)} would run in FP8, but came after the model's ScalingState "
                    "was filled. Change the model first, and then wrap and register it."
                )
            linears = attach_records(self.roles, self._recipe, self._in_fp32)
            self.fp8 = Fp8Linears(linears, self.policy)

    def precision_of(self, layer: Module) -> str:
        """The precision of the layer's products: "fp32", "bf16", "fp16" or "fp8"."""
        if self.fp8 and layer in self.fp8:
            return "fp8"
        if id(layer) in self._in_fp32 or not self.policy.is_half:
            return "fp32"
        return "bf16" if self.policy.dtype == "bfloat16" else "fp16"

    def patch(self, patches: Patches) -> None:
        """Declare the backend's stand-ins for native layers, and around them the casts."""
        policy, rows = self.policy, list(self.roles)
        for row in rows:
            if stand_in := backend().modules.stand_in(row.layer):
                if stand_in.wrapper:
                    patches.wrap(row.layer, stand_in.wrapper)
                for attribute, value in stand_in.attributes.items():
                    patches.override(row.layer, attribute, value)
        has_half_weights = any(half_weight_names(row.layer) for row in rows)
        if not (policy.is_half or has_half_weights):
            return
        for row in reversed(rows):  # a layer's wrapper goes around that of its parametrization
            layer_casts.declare_weight_hooks(patches, row.layer)
            if id(row.layer) in self._in_fp32:
                layer_casts.declare_fp32(patches, row)
            elif self.fp8 and row.layer in self.fp8:
                self.fp8.patch(row.layer, patches)
            elif policy.is_half:
                layer_casts.declare_half(patches, row, policy)
        if has_half_weights:
            self._patch_half_weights(patches)
        patches.wrap(self.model, self._run_model, transparent=True)

    def convert_outputs(self, outputs: Any) -> Any:
        """Give the floating tensors in a result the dtype that the model's outputs should have."""
        if not self.policy.is_half:
            return outputs
        return tree_map(upcast if self._fp32_outputs else self._to_half, outputs)

    def _resolve(self, roles: Roles, kept: list[Module]) -> None:
        outermost = [*kept, *(row.layer for row in roles if row.role in IN_FP32)]
        self.roles = roles
        self._rounds_inputs = self.policy.is_half and not outermost
        outermost += [each for row in roles for each in layer_casts.parametrizations(row.layer)]
        self._in_fp32 = {id(each) for top in outermost for each in walking.distinct_layers(top)}

    def _patch_half_weights(self, patches: Patches) -> None:
        weights, is_native = HalfWeights(patches), self.policy.is_half and not self.policy.emulated
        for row in self.roles:
            computes_in_half = is_native and self.precision_of(row.layer) in ("bf16", "fp16")
            weights.declare_weights(row.layer, self.policy.dtype if computes_in_half else None)
            # The model may make tensors in its weights' dtype, even where all arithmetic is fp32.
            weights.declare_call(row, widens_inputs=not is_native and row.layer is not self.model)

    def _run_model(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._cast_inputs:
            rounded = functools.partial(downcast_keeping_masks, self.policy)
            convert = rounded if self._rounds_inputs else self._unrounded
            args, kwargs = tree_map(convert, (args, kwargs))
        return self.convert_outputs(forward(*args, **kwargs))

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
