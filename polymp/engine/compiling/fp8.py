"""FP8 in a compiled layer: the scales go in as one tensor, whose gradient is the amax values.

A gradient is the one way for a compiled backward pass to return something. The flat scaling state
stays the only owner of the scales: the layer reads a copy, and reports to the state's buffers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from polymp.interfaces.compiler import NotCompilable
from polymp.interfaces.types import Module, Tensor
from polymp.native import walking
from polymp.native.arrays import is_floating
from polymp.numerics.fp8_recipe import inverse_of, scales_from
from polymp.precision.fp8.linear import Fp8Linears
from polymp.precision.fp8.scaling_records import ROLES, UNSEEN, ScalingRecord, larger_amax
from polymp.registry import backend


class LayerScaling:
    """The scaling records of the FP8 linears inside one compiled layer. There may be none."""

    def __init__(self, linears: Fp8Linears | None, layer: Module) -> None:
        inside = {id(each) for each in walking.distinct_layers(layer)}
        everywhere = linears.layers if linears else {}
        self._linears = linears
        self._names = [name for name, linear in everywhere.items() if id(linear) in inside]
        self._records = {
            (name, role): linears.records[name][role]
            for role in ROLES
            for name in self._names
            if linears
        }

    def key(self) -> tuple[bool, ...]:
        """A record whose history is full casts in one pass over a tensor, and so traces anew."""
        return tuple(record.uses_history for record in self._records.values())

    def inputs(self) -> list[Tensor]:
        """The layer's scales as one tensor, or no tensor without FP8."""
        if not self._records:
            return []
        autograd = backend().autograd
        scales = backend().kernels.concat([record.scale for record in self._records.values()], 0)
        if not autograd.is_recording():
            return [scales]
        autograd.set_requires_grad(scales, True)
        return [autograd.custom_gradient(scales, lambda same: same * 1, self._report)]

    @contextlib.contextmanager
    def tracing(self, inputs: Sequence[Tensor]) -> Iterator[Callable[[list[Tensor]], list[Tensor]]]:
        """Make the linears take their scales from what stands for `inputs()`.

        The layer's outputs must pass through the function that this gives.
        """
        if self._linears is None or not self._records:
            yield lambda outputs: outputs
            return
        autograd, kernels, (scales,) = backend().autograd, backend().kernels, inputs
        given = autograd.detach(scales)
        traced = {
            key: _TracedScaling(record, kernels.narrow(given, 0, number, 1))
            for number, (key, record) in enumerate(self._records.items())
        }
        # Autograd runs its oldest node last, so this one sees what every product has observed.
        collector = autograd.custom_gradient(
            scales,
            lambda same: same * 1,
            lambda _: kernels.concat([t.amax for t in traced.values()], 0),
        )

        def connected(outputs: list[Tensor]) -> list[Tensor]:
            if not autograd.is_recording():
                return outputs
            at = next((n for n, output in enumerate(outputs) if is_floating(output)), None)
            if at is None:
                raise NotCompilable("it has FP8 linears, but returns no floating tensor")
            return [*outputs[:at], outputs[at] + collector[0] * 0, *outputs[at + 1 :]]

        by_name = {name: {role: traced[name, role] for role in ROLES} for name in self._names}
        with self._linears.scaled_by(by_name):
            yield connected

    def _report(self, amax: Tensor) -> Tensor:
        count = len(self._names)
        for number, role in enumerate(ROLES):
            flat = self._records[self._names[0], role].buffers
            assert flat is not None
            flat.observe(self._names, backend().kernels.narrow(amax, 0, number * count, count))
        return amax


class _TracedScaling:
    """A `Scaling` that changes no record."""

    def __init__(self, record: ScalingRecord, scale: Tensor) -> None:
        tensors = backend().tensors
        self.format, self._record, self._scale = record.format, record, scale
        self.amax = tensors.full([1], UNSEEN, "float32", tensors.device(scale))

    def scales(self, amax: Tensor) -> tuple[Tensor, Tensor]:
        record, scale = self._record, self._scale
        if not record.uses_history:
            scale = scales_from(amax, self.format, record.recipe, scale)
        return scale, inverse_of(scale)

    def observe(self, amax: Tensor) -> None:
        self.amax = larger_amax(self.amax, amax)
