"""Deciding which layers of a model run in half precision, and making them do so."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from polymp.errors import SetupError
from polymp.interfaces.precision import LayerChoice
from polymp.interfaces.types import Module
from polymp.native import patching, selecting, walking
from polymp.native.arrays import is_floating
from polymp.numerics.fp8_recipe import FP8
from polymp.numerics.policy import Policy, precision_context, upcast
from polymp.precision.fp8.choice import attach_records
from polymp.precision.fp8.linear import Fp8Linears
from polymp.registry import backend
from polymp.support.tree import tree_map

# Matching by name also finds the norms that model libraries define for themselves.
_FP32_CLASS = re.compile(r"(Norm([123][dD])?|Softmax|Loss)$")


class Casting:
    """Applies a policy to a model while `active`, and then leaves nothing on it but FP8 records."""

    def __init__(
        self,
        model: Module,
        policy: Policy,
        keep_fp32: LayerChoice | Iterable[LayerChoice] = (),
        fp32_outputs: bool = True,
        recipe: FP8 | None = None,
        fresh_records: bool = False,
    ) -> None:
        if recipe is not None and not (isinstance(recipe, FP8) and policy.fp8):
            raise SetupError(f'fp8 is {recipe!r}; it takes a polymp.FP8, with precision "fp8".')
        self.model, self.policy = model, policy
        self._fp32_outputs = fp32_outputs
        self._chosen = list(selecting.select(model, keep_fp32, "keep_fp32").values())
        self.fp8: Fp8Linears | None = None
        if policy.fp8:
            linears = attach_records(model, recipe or FP8(), self._chosen, fresh_records)
            self.fp8 = Fp8Linears(linears, policy)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self.installed(), precision_context(self.policy):
            yield

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """The part that a backward pass needs too, if it replays layers."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(backend().modules.adapted(self.model))
            if self.policy.is_half:
                self._install(self.model, stack, {})
                stack.enter_context(patching.intercepted(self.model, self._run_model))
            yield

    def _install(self, layer: Module, stack: contextlib.ExitStack, seen: dict[int, bool]) -> bool:
        """Returns whether all of the layer runs in half precision."""
        if id(layer) in seen:
            return seen[id(layer)]
        modules = backend().modules
        children = [child for child in modules.children(layer).values() if child is not None]
        kind: type = type(layer)
        if any(layer is chosen for chosen in self._chosen) or (not children and _is_norm(kind)):
            stack.enter_context(patching.intercepted(layer, _run_in_fp32))
            seen[id(layer)] = False
            return False
        all_half = all([self._install(child, stack, seen) for child in children])  # noqa: C419
        if self.fp8 and layer in self.fp8:
            stack.enter_context(self.fp8.installed(layer))
        elif walking.owns_parameters(layer) and not getattr(layer, "follows_precision", False):
            stack.enter_context(patching.read_through(layer, lambda _, w: self.policy.downcast(w)))
            if all_half:  # rounding its result would otherwise undo an fp32 layer inside it
                stack.enter_context(patching.intercepted(layer, self._run_in_half))
        seen[id(layer)] = all_half
        return all_half

    def _run_in_half(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map(self.policy.downcast, (args, kwargs))
        return tree_map(self.policy.downcast, forward(*args, **kwargs))

    def _run_model(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map(self.policy.downcast, (args, kwargs))
        return tree_map(upcast if self._fp32_outputs else self._narrow, forward(*args, **kwargs))

    def _narrow(self, value: Any) -> Any:
        return backend().tensors.cast(value, self.policy.dtype) if is_floating(value) else value


@functools.cache
def _is_norm(kind: type) -> bool:
    return any(_FP32_CLASS.search(base.__name__) for base in kind.__mro__)


def _run_in_fp32(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map(upcast, (args, kwargs))
    with precision_context(None):
        return forward(*args, **kwargs)
