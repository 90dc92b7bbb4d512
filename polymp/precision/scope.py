"""When a precision wrapper's casts are in force: in its calls, and in their backward passes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from polymp.native.patching import Patches
from polymp.numerics.policy import precision_context
from polymp.precision.casting import Casting
from polymp.precision.recomputed import is_recomputing
from polymp.registry import backend
from polymp.support.tree import tree_leaves

_callers: ContextVar[Mapping[int, CastingScope | None]] = ContextVar(
    "polymp_callers", default=MappingProxyType({})
)
"""Through which scope this thread has called each model, by the model's `id`; None if directly."""


class CastingScope:
    """Runs functions with a model's casts in force.

    A model's own checkpointing runs its layers again, so the casts come back for each backward pass
    through a result. Meanwhile another thread may call the model, directly or through another
    wrapper, and does not see them.
    """

    def __init__(self, casting: Casting) -> None:
        self.casting = casting
        self._patches = Patches(
            casting.model, casting.patch, self._patch_model, only_if=self._is_in_force
        )
        self._calls: list[None] = []
        self._backward_passes: dict[object, Callable[[], bool]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no calls under way."""
        return CastingScope, (self.casting,)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._forget_failed_passes()
        self._calls.append(None)
        try:
            with self._patches, self._calling(self), precision_context(self.casting.policy):
                result = function(*args, **kwargs)
        finally:
            self._calls.pop()
        if backend().autograd.is_recording() and not backend().runtime.is_tracing():
            self._await_backward(result)
        return result

    def _await_backward(self, result: Any) -> None:
        autograd, leaves = backend().autograd, tree_leaves(result)
        is_tensor = backend().tensors.is_tensor
        # A result may also be an object of the model's own, such as a distribution.
        holders = [vars(x) for x in leaves if not is_tensor(x) and hasattr(x, "__dict__")]
        for tensor in filter(is_tensor, leaves + tree_leaves(holders)):
            if autograd.requires_grad(tensor) and not autograd.is_leaf(tensor):
                autograd.observe(tensor, self._begin_backward)

    def _begin_backward(self, _: object) -> None:
        self._forget_failed_passes()
        key = object()
        if is_running := backend().autograd.on_backward_end(lambda: self._end_backward(key)):
            self._patches.__enter__()
            self._backward_passes[key] = is_running

    def _end_backward(self, key: object) -> None:
        if self._backward_passes.pop(key, None):
            self._patches.__exit__()

    def _forget_failed_passes(self) -> None:
        for key, is_running in list(self._backward_passes.items()):
            if not is_running():
                self._end_backward(key)

    def _is_in_force(self) -> bool:
        callers = _callers.get()
        if id(self.casting.model) in callers:
            return callers[id(self.casting.model)] is self
        # This is a backward pass, or a thread that the model has started.
        self._forget_failed_passes()
        return bool(self._calls or self._backward_passes)

    def _patch_model(self, patches: Patches) -> None:
        patches.wrap(patches.model, self._run_model, transparent=True)

    def _run_model(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if id(self.casting.model) in _callers.get() or is_recomputing():
            return forward(*args, **kwargs)
        with self._calling(None):
            return forward(*args, **kwargs)

    @contextlib.contextmanager
    def _calling(self, scope: CastingScope | None) -> Iterator[None]:
        token = _callers.set({**_callers.get(), id(self.casting.model): scope})
        try:
            yield
        finally:
            _callers.reset(token)
