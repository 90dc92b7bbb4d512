"""A compiled layer: one checked program for each way in which the layer is called."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from polymp.distributed.randomness import RandomStreams
from polymp.engine.compiling.calls import LayerCall, ResultForm
from polymp.engine.compiling.fp8 import LayerScaling
from polymp.engine.compiling.notices import Notices
from polymp.engine.compiling.programs import CheckedProgram, Programs
from polymp.engine.guards import forbidding_side_effects, outside_reads
from polymp.interfaces.compiler import NotCompilable
from polymp.interfaces.types import Module
from polymp.native import walking
from polymp.native.patching import substituted
from polymp.native.snapshot import Snapshot
from polymp.native.walking import Slot
from polymp.numerics.policy import precision_context
from polymp.ops._indices import DeferredIndexChecks
from polymp.parallel.zero.stage import ZeroStage
from polymp.registry import backend

TRACES_A_LAYER = 8
_REFUSED = -1


@dataclass
class _Traces:
    """The traces that were made under one Python state, by the key of their call."""

    state: Snapshot
    slots: list[Slot]
    by_key: dict[Hashable, tuple[CheckedProgram, ResultForm]] = field(default_factory=dict)
    expired: set[Hashable] = field(default_factory=set)
    """The keys whose traces must be checked again before their next use."""


@dataclass
class SharedContext:
    """What the compiled layers of an engine have in common."""

    programs: Programs
    zero: ZeroStage
    random: RandomStreams
    notices: Notices
    index_checks: DeferredIndexChecks | None = None
    """Those of the present step; None while the layers are to run eagerly."""


class CompiledLayer:
    """A wrapper for `Patches.wrap` that runs a layer through a program."""

    def __init__(
        self, name: str, layer: Module, scaling: LayerScaling, shared: SharedContext
    ) -> None:
        self.name, self.layer, self._scaling, self._shared = name, layer, scaling, shared
        self.rounded: dict[int, str] = {}
        """By `id`, the dtype of each parameter that the layer uses only after rounding it."""
        self._traces: list[_Traces] = []
        self._traces_left = {True: TRACES_A_LAYER, False: TRACES_A_LAYER}
        """For training, and apart from that for calls without gradients."""

    @property
    def is_compiled(self) -> bool:
        """False once compiling has failed, unless some calls do run compiled."""
        return self._traces_left[True] != _REFUSED or any(each.by_key for each in self._traces)

    def expire(self) -> None:
        for traces in self._traces:
            traces.expired = set(traces.by_key)

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        shared = self._shared
        if (checks := shared.index_checks) is None:
            return forward(*args, **kwargs)
        traces = self._current_traces()
        slots = traces.slots if traces else _tensor_slots(self.layer)
        # Also for an eager call, so that all data ranks gather alike, whichever of them compile.
        with shared.zero.gathered_together([slot.tensor for slot in slots], self.rounded) as whole:
            weights = list(zip(slots, whole, strict=True))
            call = LayerCall(self.layer, forward, (args, kwargs), weights, self._scaling)
            # The call puts its precision in force itself, so the traced backward pass has none.
            with precision_context(None):
                if traces and (found := self._trace(traces, call)):
                    program, result_form = found
                    outputs = shared.programs.call(program, call, call.inputs)
                    return result_form.rebuild(outputs, checks)
            with substituted((slot, value) for slot, value in weights if value is not slot.tensor):
                return forward(*args, **kwargs)

    def _current_traces(self) -> _Traces | None:
        """Tensors are the inputs of a trace, so replacing one calls for no new trace."""
        for traces in reversed(self._traces):
            if traces.state.is_current(is_input=lambda _: True):
                return traces
        if not self._may_trace():
            return None
        self._traces.append(_Traces(Snapshot(self=self.layer), _tensor_slots(self.layer)))
        return self._traces[-1]

    def _trace(self, traces: _Traces, call: LayerCall) -> tuple[CheckedProgram, ResultForm] | None:
        shared = self._shared
        try:
            random, has_hooks = shared.random, backend().modules.has_hooks(self.layer)
            key = call.key(shared.programs.compiler), random.is_split, random.drops, has_hooks
            before = traces.by_key.pop(key) if key in traces.expired else None
            traces.expired.discard(key)
            if key in traces.by_key or not (before or self._may_trace()):
                return traces.by_key.get(key)
            self._check_hooks()
            if reason := outside_reads(traces.state):
                raise NotCompilable(reason)
            weights = call.own_inputs if shared.zero.shards_weights else 0
            # The call guards its forward pass, and this also a tensor's hooks in the backward pass.
            guard = forbidding_side_effects(Snapshot(self=self.layer))
            program = shared.programs.checked(call, call.inputs, call.free_dims, weights, guard)
        except NotCompilable as refusal:
            shared.notices.refuse(self.name, refusal)
            self._traces_left[backend().autograd.is_recording()] = _REFUSED
            return None
        assert call.result_form is not None
        traces.by_key[key] = program, call.result_form
        self._traces_left[backend().autograd.is_recording()] -= before is None
        return traces.by_key[key]

    def _may_trace(self) -> bool:
        trains = backend().autograd.is_recording()
        if self._traces_left[trains] == 0:
            self._shared.notices.warn_once(
                "limit",
                f"{self.name or 'The model'} has been compiled for {TRACES_A_LAYER} shapes, modes "
                "or Python values, and runs eagerly for any other. Pad batches to a few shapes, "
                "and pass numbers that change as tensors.",
            )
        return self._traces_left[trains] > 0

    def _check_hooks(self) -> None:
        """The layer's own hooks run outside its `forward`, and so outside the program."""
        for name, inner in walking.first_names(self.layer).items():
            if name and backend().modules.has_hooks(inner):
                raise NotCompilable(f"its layer {name} has a hook, which would run only once")


def _tensor_slots(layer: Module) -> list[Slot]:
    """The slots of parameters and buffers, and of tensors that are plain attributes."""
    attributes = [
        Slot(f"{name}.{key}", owner, vars(owner), key, is_parameter=False, persistent=False)
        for name, owner in walking.first_names(layer).items()
        for key, value in vars(owner).items()
        if backend().tensors.is_tensor(value)
    ]
    places = {(id(slot.table), slot.key): slot for slot in (*walking.slots(layer), *attributes)}
    return list(places.values())
