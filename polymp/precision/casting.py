"""Deciding which layers of a model run in half precision, and making them do so."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

from polymp.errors import SetupError
from polymp.interfaces.modules import PortableLayer
from polymp.interfaces.precision import LayerChoice
from polymp.interfaces.types import Module
from polymp.native import selecting, walking
from polymp.native.arrays import is_floating
from polymp.native.patching import Patches
from polymp.numerics.fp8_recipe import FP8
from polymp.numerics.policy import Policy, precision_context, upcast
from polymp.precision.fp8.choice import attach_records
from polymp.precision.fp8.linear import Fp8Linears
from polymp.registry import backend
from polymp.support.tree import tree_map

# Matching by name also finds the norms that model libraries define for themselves.
_FP32_CLASS = re.compile(r"(Norm([123][dD])?|Softmax|Loss)$")


class Casting:
    """The casts that make a model follow a precision policy.

    polymp's own layers cast for themselves inside `precision_context(policy)`. Native layers need
    the changes that `patch` declares. FP8 linears get their scaling records at once, and keep them.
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
        self.model, self.policy = model, policy
        self._fp32_outputs, self._cast_inputs = fp32_outputs, cast_inputs
        self._kept_in_fp32 = list(selecting.select(model, keep_fp32, "keep_fp32").values())
        self.fp8: Fp8Linears | None = None
        if policy.fp8:
            linears = attach_records(model, recipe or FP8(), self._kept_in_fp32, fresh_records)
            self.fp8 = Fp8Linears(linears, policy)

    def patch(self, patches: Patches) -> None:
        """Declare the backend's stand-ins for native layers, and around them the casts."""
        for layer in walking.distinct_layers(self.model):
            if stand_in := backend().modules.stand_in(layer):
                if stand_in.wrapper:
                    patches.wrap(layer, stand_in.wrapper)
                for attribute, value in stand_in.attributes.items():
                    patches.override(layer, attribute, value)
        if self.policy.is_half:
            self._patch_layer(self.model, patches, {})
            patches.wrap(self.model, self._run_model, transparent=True)

    def _patch_layer(self, layer: Module, patches: Patches, seen: dict[int, bool]) -> bool:
        """Patch a layer and those inside it. Returns whether all of them run in half precision."""
        if id(layer) in seen:
            return seen[id(layer)]
        modules = backend().modules
        children = [child for child in modules.children(layer).values() if child is not None]
        kind: type = type(layer)
        if any(layer is kept for kept in self._kept_in_fp32) or (not children and _is_norm(kind)):
            patches.wrap(layer, _run_in_fp32)
            seen[id(layer)] = False
            return False
        all_half = all([self._patch_layer(child, patches, seen) for child in children])  # noqa: C419
        if self.fp8 and layer in self.fp8:
            self.fp8.patch(layer, patches)
        elif walking.owns_parameters(layer) and not isinstance(layer, PortableLayer):
            patches.convert_parameters(layer, self.policy.downcast)
            if all_half:  # rounding its result would otherwise undo an fp32 layer inside it
                patches.wrap(layer, self._run_in_half)
        seen[id(layer)] = all_half
        return all_half

    def _run_in_half(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map(self.policy.downcast, (args, kwargs))
        return tree_map(self.policy.downcast, forward(*args, **kwargs))

    def _run_model(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._cast_inputs:
            args, kwargs = tree_map(self.policy.downcast, (args, kwargs))
        return tree_map(upcast if self._fp32_outputs else self._to_half, forward(*args, **kwargs))

    def _to_half(self, value: Any) -> Any:
        return backend().tensors.cast(value, self.policy.dtype) if is_floating(value) else value


@functools.cache
def _is_norm(kind: type) -> bool:
    return any(_FP32_CLASS.search(base.__name__) for base in kind.__mro__)


def _run_in_fp32(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map(upcast, (args, kwargs))
    with precision_context(None):
        return forward(*args, **kwargs)
