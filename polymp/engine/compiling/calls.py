"""One call of a layer, turned into a function of tensors alone."""

from __future__ import annotations

import contextlib
import enum
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from polymp.engine.compiling.fp8 import LayerScaling
from polymp.engine.guards import forbidding_side_effects
from polymp.interfaces.compiler import Compiler, NotCompilable
from polymp.interfaces.types import Module, Tensor
from polymp.native.patching import substituted
from polymp.native.snapshot import PLAIN_TYPES, Snapshot
from polymp.native.walking import Slot
from polymp.numerics.fusion import fusing_with, unfused
from polymp.numerics.policy import active_policy, precision_context
from polymp.ops._indices import DeferredIndexChecks
from polymp.ops.dot_product_attention import Packing
from polymp.registry import backend
from polymp.support.tree import tree_leaves, tree_map, with_leaves

_TENSOR = object()


@dataclass(frozen=True)
class ResultForm:
    """What turns a call's flat outputs back into the layer's result."""

    containers: Any
    """The result, with a placeholder for each tensor."""
    index_ranges: list[tuple[str, int]]
    """The checks of ids and labels inside the layer, whose offenders are the last outputs."""

    def rebuild(self, outputs: Sequence[Tensor], checks: DeferredIndexChecks) -> Any:
        remaining = iter(outputs)
        result = with_leaves(self.containers, lambda leaf: leaf is _TENSOR, remaining)
        checks.offenders += remaining
        checks.ranges += self.index_ranges
        return result


class LayerCall:
    """A `TensorFunction` of the layer's weights, its FP8 scales and its arguments' tensors."""

    def __init__(
        self,
        layer: Module,
        forward: Callable[..., Any],
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        weights: Sequence[tuple[Slot, Tensor]],
        scaling: LayerScaling,
    ) -> None:
        self._layer, self._forward, self._arguments = layer, forward, arguments
        self._weights, self._scaling, self._policy = weights, scaling, active_policy()
        self._scales = scaling.inputs()
        own = {id(each): each for each in (*(tensor for _, tensor in weights), *self._scales)}
        given = filter(backend().tensors.is_tensor, tree_leaves(arguments))
        self.inputs = list((own | {id(each): each for each in given}).values())
        """Each tensor once. The first `own_inputs` are the weights, buffers and scales."""
        self.own_inputs = len(own)
        is_packed = any(isinstance(each, Packing) for each in arguments[0])
        self.free_dims = [
            1 if is_packed and n >= len(own) else None for n in range(len(self.inputs))
        ]
        """Packed rows have another length in each call, which must not need another trace."""
        self._positions = {id(each): position for position, each in enumerate(self.inputs)}
        self.result_form: ResultForm | None = None
        """Known once the function has run eagerly."""

    def key(self, compiler: Compiler) -> Hashable:
        """All that a trace of this call assumes, apart from the layer's own Python state."""
        is_tensor = backend().tensors.is_tensor
        arguments = tree_map(
            lambda leaf: f"<{self._positions[id(leaf)]}>" if is_tensor(leaf) else _constant(leaf),
            self._arguments,
        )
        ties = tuple(self._positions[id(tensor)] for _, tensor in self._weights)
        modes = backend().autograd.is_recording(), self._policy, self._scaling.key()
        described = tuple(map(compiler.describe, self.inputs, self.free_dims))
        return repr(arguments), described, ties, modes

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        is_tensor, is_eager = backend().tensors.is_tensor, not backend().runtime.is_tracing()

        def stand_in(value: Any) -> Any:
            return inputs[self._positions[id(value)]] if is_tensor(value) else value

        args, kwargs = tree_map(stand_in, self._arguments)
        checks = DeferredIndexChecks(always=True)
        with (
            substituted((slot, stand_in(tensor)) for slot, tensor in self._weights),
            self._scaling.tracing(list(map(stand_in, self._scales))) as connected,
            precision_context(self._policy),
            fusing_with(unfused),
            checks.collecting(),
            self._guard(args, kwargs) if is_eager else contextlib.nullcontext(),
        ):
            result = self._forward(*args, **kwargs)
        if is_eager:
            containers = tree_map(
                lambda x: _TENSOR if is_tensor(x) else _constant(x, "returns"), result
            )
            self.result_form = ResultForm(containers, checks.ranges)
        outputs = connected(list(filter(is_tensor, tree_leaves(result))))
        return list(itertools.chain(outputs, checks.offenders))

    def _guard(self, args: Any, kwargs: Any) -> contextlib.AbstractContextManager[None]:
        return forbidding_side_effects(Snapshot(self=self._layer, args=args, kwargs=kwargs))


def _constant(value: Any, verb: str = "takes") -> Any:
    """The value itself, if it cannot change inside. A dtype or a device is such a value."""
    is_frameworks = type(value).__module__ == backend().spec.framework
    is_plain = isinstance(value, (*PLAIN_TYPES, enum.Enum, slice, range, type))
    if is_plain or (is_frameworks and type(value).__name__ in ("dtype", "device")):
        return value
    raise NotCompilable(f"it {verb} a {type(value).__name__}, which is no tensor or plain value")
