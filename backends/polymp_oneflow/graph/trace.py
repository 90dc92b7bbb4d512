"""Recording a loss function into a graph, with its stages and its recomputed layers."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import oneflow as flow

from polymp.engine.job import Job
from polymp.errors import SetupError
from polymp.native import patching
from polymp.native.patching import Patches
from polymp.native.snapshot import Change, Snapshot
from polymp.numerics.policy import precision_context
from polymp.parallel.pipeline import CALL_ONCE
from polymp.support.tree import tree_leaves, with_leaves
from polymp_oneflow.graph.checks import Writes, check_replaced_tensors
from polymp_oneflow.graph.layout import Layout
from polymp_oneflow.graph.variables import Variable, Variables

STAGE_USES = ("loss", "weights", "layers")


class Region(flow.nn.Module):
    """A graph configures modules, so code that needs a stage id or checkpointing runs in one."""

    def forward(self, function: Callable[..., Any], *tensors: flow.Tensor) -> Any:
        function(*tensors)


def run_in(region: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The region sees just the tensors, on which it marks its border, whatever holds them."""
    results = []

    def call(*tensors: flow.Tensor) -> None:
        inner = with_leaves((args, kwargs), flow.is_tensor, tensors)
        results.append(function(*inner[0], **inner[1]))

    region(call, *filter(flow.is_tensor, tree_leaves((args, kwargs))))
    return results[0]


class LossTracer:
    """`graph` has the proxies `variables`, `recomputed` and one for each of `STAGE_USES`."""

    def __init__(self, graph: Any, job: Job, layout: Layout, variables: Variables) -> None:
        self._graph, self._job, self._layout, self._variables = graph, job, layout, variables
        self._read: dict[Variable, flow.Tensor] = {}
        self._calls = 0
        self.snapshot = Snapshot(model=job.model, loss_fn=job.loss_fn)
        self.changes: list[Change] = []
        """What the traced Python did to the snapshot. It has been undone."""
        self.writes = Writes(self.snapshot.names)

    def on_stage(
        self, use: str, stage: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._job.stages.count == 1:
            return function(*args, **kwargs)
        return run_in(getattr(self._graph, use)[stage], function, *args, **kwargs)

    def loss(self, batch: Any, passes: int) -> dict[str, flow.Tensor]:
        """Call this on the last stage."""
        job = self._job
        read = functools.partial(self._variables.read, self._graph.variables, passes=passes)
        for stage in range(job.stages.count):
            self._read |= self.on_stage("weights", stage, read, stage)
        placed = self._variables.placed(self._read)
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "(?s).* is called in a nn.Graph, but not registered")
            stack.callback(lambda: self.changes.extend(self.snapshot.undo_changes()))
            stack.enter_context(patching.substituted(placed))
            stack.enter_context(
                Patches(job.model, self._patch_stages, job.casting.patch, self._patch_recomputed)
            )
            stack.enter_context(precision_context(job.casting.policy))
            stack.enter_context(self.writes.watching([s for s, x in placed if x is not None]))
            with self._layout.tracing(stage=-1):
                values = job.compute(batch)
        if not self._layout.is_global:  # where a graph cannot read a tensor of the model's own
            check_replaced_tensors(self.changes)
        if job.stages.count > 1 and self._calls != 1:
            raise SetupError(CALL_ONCE)
        return values

    def _patch_stages(self, patches: Patches) -> None:
        if self._job.stages.count > 1:
            patches.wrap(self._job.model, self._run_stages)

    def _patch_recomputed(self, patches: Patches) -> None:
        # A graph that only evaluates has no regions.
        for layer, region in zip(
            self._job.recompute.values(), self._graph.recomputed, strict=False
        ):
            patches.wrap(layer, functools.partial(run_in, region))

    def _run_stages(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        result = None
        for stage in range(self._job.stages.count):
            result = self.on_stage("layers", stage, self._run_stage, stage, result, args, kwargs)
        return result

    def _run_stage(self, stage: int, received: Any, args: Any, kwargs: Any) -> Any:
        with (
            patching.substituted(self._variables.tied_into(stage, self._read)),
            self._layout.tracing(stage),
        ):
            return self._job.stages.run(stage, received, args, kwargs)
