"""When a precision wrapper's casts are in force: in its calls, and in their backward passes."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.native.patching import Patches
from polymp.native.snapshot import Snapshot
from polymp.numerics.policy import (
    checking_products_with,
    is_in_precision_context,
    precision_context,
)
from polymp.precision.casting import Casting
from polymp.registry import backend
from polymp.support.tree import tree_leaves

_callers: ContextVar[Mapping[int, CastingScope | None]] = ContextVar(
    "polymp_callers", default=MappingProxyType({})
)
"""Through which scope this thread has called each model, by the model's `id`; None if directly."""


@dataclass(eq=False)
class _BackwardPass:
    """The backward pass through one call."""

    thread: int
    is_running: Callable[[], bool]
    inputs_left: int | None
    """How many of the call's inputs still wait for their gradient; None if it has no such input."""


class CastingScope:
    """Runs functions with a model's casts in force.

    A model's own checkpointing runs its code again, so the casts come back for each backward pass
    through a result, in the methods of the model's layers. Meanwhile another thread may call the
    model, directly or through another wrapper, and does not see them.
    """

    def __init__(self, casting: Casting) -> None:
        self.casting = casting
        self._patches = Patches(casting.model, self._patch, only_if=self._is_in_force)
        self._calls: list[None] = []
        self._backward_passes: dict[object, _BackwardPass] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no calls under way."""
        return CastingScope, (self.casting,)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._forget_failed_passes()
        before = self._kept()
        self._calls.append(None)
        try:
            with self._patches, self._calling(self), precision_context(self.casting.policy):
                result = function(*args, **kwargs)
        finally:
            self._calls.pop()
        if backend().autograd.is_recording() and not backend().runtime.is_tracing():
            kept = [each for key, each in self._kept().items() if key not in before]
            inputs, outputs = map(_computed_tensors, ((args, kwargs), (result, kept)))
            self._await_backward(inputs, outputs)
        return result

    def _kept(self) -> dict[int, Tensor]:
        """By `id`, the tensors that hooks and attributes hold. A loss may use only those."""
        if not (self.casting.policy.is_half and backend().autograd.is_recording()):
            return {}
        modules, layers = backend().modules, [row.layer for row in self.casting.roles]
        hooked = list(filter(modules.has_hooks, layers))
        owners = [*hooked, *(row.layer for row in self.casting.roles if row.author == "user")]
        tables = (table for each in owners for table in (vars(each), modules.buffers(each)))
        found: list[Any] = [
            x for table in tables for x in table.values() if backend().tensors.is_tensor(x)
        ]
        if hooked:
            hooks = Snapshot(True, layers, hooks=list(map(modules.hook_tables, hooked)))
            found += [each for _, each in hooks.tensors]
        return {id(each): each for each in found}

    def _await_backward(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        call, policy = object(), self.casting.policy
        for output in outputs:
            begin = functools.partial(self._begin_backward, call, len(inputs) or None)
            backend().autograd.observe(output, begin)
        for each in inputs:
            backend().autograd.observe(each, functools.partial(self._reach_input, call))
        if policy.is_half and policy.emulated:
            backend().kernels.intercept_in_backward(inputs, outputs, policy)

    def _begin_backward(self, call: object, inputs: int | None, _: Tensor) -> None:
        self._forget_failed_passes()
        if call in self._backward_passes:
            return
        if is_running := backend().autograd.on_backward_end(lambda: self._end_backward(call)):
            self._patches.__enter__()
            self._backward_passes[call] = _BackwardPass(threading.get_ident(), is_running, inputs)

    def _reach_input(self, call: object, _: Tensor) -> None:
        if (backward := self._backward_passes.get(call)) and backward.inputs_left:
            backward.inputs_left -= 1

    def _end_backward(self, call: object) -> None:
        if self._backward_passes.pop(call, None):
            self._patches.__exit__()

    def _forget_failed_passes(self) -> None:
        for call, backward in list(self._backward_passes.items()):
            if not backward.is_running():
                self._end_backward(call)

    def _own_backward_passes(self) -> list[_BackwardPass]:
        self._forget_failed_passes()
        passes = list(self._backward_passes.values())
        return [each for each in passes if each.thread == threading.get_ident()]

    def _refuse_stray_product(self) -> None:
        """A pass may visit several models in any order, so such a product could be anyone's."""
        is_inside = any(each.inputs_left != 0 for each in self._own_backward_passes())
        if is_inside and backend().autograd.is_recording():
            raise SetupError(
                "Checkpointing runs one of polymp's products again outside the layers of any "
                "PrecisionWrapper, so its precision is unknown. Checkpoint a layer or a layer's "
                'method, not a plain function, and wrap an fp32 model too, with precision "fp32".'
            )

    def _is_in_force(self) -> bool:
        callers = _callers.get()
        if id(self.casting.model) in callers:
            return callers[id(self.casting.model)] is self
        # This is a backward pass, or a thread that the model has started.
        self._forget_failed_passes()
        return bool(self._calls or self._backward_passes)

    def _patch(self, patches: Patches) -> None:
        self.casting.follow_model()
        self.casting.patch(patches)
        for row in self.casting.roles:
            for method in row.methods:
                patches.wrap(row.layer, self._run_layer, method, transparent=True)
        patches.wrap(patches.model, self._run_model, transparent=True)
        if self.casting.policy.is_half:
            patches.hold(functools.partial(checking_products_with, self._refuse_stray_product))

    def _run_layer(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_in_precision_context():
            return forward(*args, **kwargs)
        with precision_context(self.casting.policy):
            return forward(*args, **kwargs)

    def _run_model(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if id(self.casting.model) in _callers.get() or self._own_backward_passes():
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


def _computed_tensors(tree: Any) -> list[Tensor]:
    """The tensors with a gradient history, also those in an object such as a distribution."""
    autograd, is_tensor, leaves = backend().autograd, backend().tensors.is_tensor, tree_leaves(tree)
    holders = [vars(x) for x in leaves if not is_tensor(x) and hasattr(x, "__dict__")]
    tensors = filter(is_tensor, leaves + tree_leaves(holders))
    return [each for each in tensors if autograd.requires_grad(each) and not autograd.is_leaf(each)]
