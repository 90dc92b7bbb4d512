"""Weights that are stored in half precision, in a model that computes in another dtype.

Code that reads one gets a float32 copy, which is copied back when the layer that read it returns.
Both casts are exact, so that changes only what the code has written.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from polymp.interfaces.compiler import NotCompilable
from polymp.interfaces.types import HALF_DTYPES, Module, Tensor
from polymp.native import walking
from polymp.native.arrays import to_numpy
from polymp.native.patching import Patches
from polymp.native.roles import LayerRole, sublayers
from polymp.numerics.fusion import is_inside_compiled_layer
from polymp.numerics.policy import report_cast, running_product, upcast
from polymp.registry import backend
from polymp.support.tree import tree_map

_Copies: TypeAlias = dict[int, tuple[Tensor, Tensor]]
"""Each weight with its copy, by the weight's `id`."""

_running: ContextVar[tuple[_Copies, ...]] = ContextVar("polymp_half_weights", default=())
"""The copies of each layer that is running, the innermost last."""


def half_weight_names(layer: Module, unless: str | None = None) -> list[str]:
    """The layer's own half-precision parameters, less running statistics and the dtype `unless`."""
    return [
        key
        for key, value in walking.real_parameter_table(layer).items()
        if value is not None and key not in backend().modules.statistic_names
        if backend().tensors.dtype(value) in set(HALF_DTYPES) - {unless}
    ]


class HalfWeights:
    """Declares the copies to `patches`. What is read outside any layer lasts as long as those."""

    def __init__(self, patches: Patches) -> None:
        self._patches, self._outermost = patches, _Copies()
        patches.hold(functools.partial(_copying_back, self._outermost))

    def declare_weights(self, layer: Module, native_dtype: str | None) -> None:
        """A weight in the dtype that the layer computes in needs no copy."""
        if names := half_weight_names(layer, unless=native_dtype):
            self._patches.convert_parameters(layer, self._read, keys=names)

    def declare_call(self, row: LayerRole, widens_inputs: bool) -> None:
        if walking.is_callable(row.layer):
            # The hooks of a layer's children run inside it.
            has_hooks = row.author == "framework" and sublayers(row.layer)
            is_limited = walking.limited_table(row.layer) is not None
            may_write = is_limited or has_hooks or (row.author == "user" and not row.is_product)
            run = functools.partial(_run, bool(may_write), widens_inputs)
            self._patches.wrap(row.layer, run, transparent=True)

    def _read(self, weight: Tensor) -> Tensor:
        if running_product():  # it converts its operands itself
            return weight
        autograd, scopes = backend().autograd, (self._outermost, *_running.get())
        copies = next((each for each in scopes if id(weight) in each), scopes[-1])
        if id(weight) in copies:
            _, copy = copies[id(weight)]
            needs_gradient = autograd.is_recording() and autograd.requires_grad(weight)
            if autograd.requires_grad(copy) or not needs_gradient:
                return copy
            backend().tensors.copy_(weight, copy)
        if (copy := upcast(weight)) is not weight:
            report_cast(weight, copy, upcast)
            copies[id(weight)] = weight, copy
        return copy


def _run(
    may_write: bool, widens_inputs: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if widens_inputs:
        args, kwargs = tree_map(upcast, (args, kwargs))
    copies = _Copies()
    token = _running.set((*_running.get(), copies))
    try:
        with _copying_back(copies) if may_write else contextlib.nullcontext():
            return forward(*args, **kwargs)
    finally:
        _running.reset(token)


@contextlib.contextmanager
def _copying_back(copies: _Copies) -> Iterator[None]:
    try:
        yield
    finally:
        while copies:
            _copy_back(*copies.popitem()[1])


def _copy_back(weight: Tensor, copy: Tensor) -> None:
    if not is_inside_compiled_layer():
        backend().tensors.copy_(weight, copy)
    elif not (backend().runtime.is_tracing() or np.all(to_numpy(weight) == to_numpy(copy))):
        raise NotCompilable("it writes to a weight that is stored in half precision")
