"""FP8 in a graph: scales go in as an input, and amax values come out as outputs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import oneflow as flow

from polymp import tensor, to_numpy
from polymp.engine.job import Job
from polymp.numerics.fp8_recipe import inverse_of, scales_from
from polymp.precision.fp8.choice import records_of
from polymp.precision.fp8.scaling_records import ScalingRecord, larger_amax
from polymp_oneflow.graph.layout import Layout


class _TracedScaling:
    """Implements `Scaling`. A negative input is the fallback of a record that is still filling."""

    def __init__(self, record: ScalingRecord, given: flow.Tensor) -> None:
        self.format, self._recipe = record.format, record.recipe
        self._given = given
        self.amax: flow.Tensor | None = None

    def scales(self, amax: flow.Tensor) -> tuple[flow.Tensor, flow.Tensor]:
        given = self._given
        if given.is_global and given.placement != amax.placement:
            given = given.to_global(amax.placement)
        scale = flow.where(given > 0, given, scales_from(amax, self.format, self._recipe, -given))
        return scale, inverse_of(scale)

    def observe(self, amax: flow.Tensor) -> None:
        self.amax = amax if self.amax is None else larger_amax(self.amax, amax)


class GraphScaling:
    """Numbers the records of a job, of which there are none without FP8."""

    def __init__(self, job: Job, layout: Layout) -> None:
        self._linears, self._layout = job.casting.fp8, layout
        self._records = {
            (name, role): record
            for name, layer in (self._linears.layers if self._linears else {}).items()
            for role, record in records_of(layer).items()
        }
        self._traced: list[_TracedScaling] = []

    def inputs(self, passes: int) -> list[flow.Tensor]:
        records = self._records.values()
        if not records:
            return []
        signs = np.array([1 if each.uses_history else -1 for each in records], np.float32)
        scales = to_numpy(flow.cat([each.scale for each in records])) * signs
        return [self._layout.spread(tensor(np.tile(scales, passes)), self._layout.whole, stage=0)]

    @contextlib.contextmanager
    def tracing(self, inputs: Sequence[flow.Tensor]) -> Iterator[None]:
        if self._linears is None:
            yield
            return
        by_layer: dict[str, dict[str, _TracedScaling]] = {}
        self._traced = []
        for number, ((name, role), record) in enumerate(self._records.items()):
            self._traced.append(_TracedScaling(record, inputs[0].narrow(0, number, 1)))
            by_layer.setdefault(name, {})[role] = self._traced[-1]
        with self._linears.scaled_by(by_layer):
            yield

    def outputs(self) -> dict[str, flow.Tensor]:
        """Once the backward pass is traced: a row for each stage, under its records' numbers."""
        by_stage: dict[str, dict[int, flow.Tensor]] = {}
        for number, each in enumerate(self._traced):
            if (amax := each.amax) is not None:
                by_stage.setdefault(str(amax.is_global and amax.placement), {})[number] = amax
        return {
            ",".join(map(str, seen)): flow.cat(list(seen.values())) for seen in by_stage.values()
        }

    def observe(self, outputs: Mapping[str, Sequence[float]]) -> None:
        """Given the values of `outputs`, one pass after the other."""
        records = list(self._records.values())
        for key, values in outputs.items():
            numbers = list(map(int, key.split(",")))
            largest = tensor(np.reshape(values, (-1, len(numbers))).max(0))
            for at, number in enumerate(numbers):
                records[number].observe(largest[at : at + 1])
