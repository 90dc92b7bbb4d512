"""Compiling a graph for each kind of step, and finding it again."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

import oneflow as flow

from polymp import tensor
from polymp.distributed.messages import all_gather_json
from polymp.engine.graph_contract import MOST_COMPILES, TooManyGraphs
from polymp.engine.guards import outside_reads
from polymp.engine.job import Job
from polymp.interfaces.compiler import NotCompilable
from polymp.native.snapshot import Snapshot
from polymp_oneflow import private
from polymp_oneflow.graph import lifetime
from polymp_oneflow.graph.audit import Audit
from polymp_oneflow.graph.checks import DanglingCast
from polymp_oneflow.graph.feed import Feed
from polymp_oneflow.graph.fp8 import GraphScaling
from polymp_oneflow.graph.gradient_norm import expose_norm
from polymp_oneflow.graph.job_editor import JobEditor
from polymp_oneflow.graph.layout import Layout, local_part
from polymp_oneflow.graph.noise import separate_seeds
from polymp_oneflow.graph.optimizers import STEP_NUMBERS, Updates
from polymp_oneflow.graph.state import TrainingState
from polymp_oneflow.graph.step import StepGraph
from polymp_oneflow.graph.variables import Variables
from polymp_oneflow.scheduling import wake_without_preempting


@dataclass(frozen=True)
class CompiledGraph:
    """A compiled graph and, if it trains, its update operators."""

    graph: StepGraph
    audit: Audit
    updates: Updates | None = None
    step_numbers: flow.Tensor | None = None

    def set_step_numbers(self, numbers: list[float]) -> None:
        if self.step_numbers is not None and (own := local_part(self.step_numbers)).numel():
            private.assign(own, tensor(numbers, "float32", "cpu"))


class CompiledGraphs:
    """The compiled graphs of one engine, which all use its variables and its state.

    OneFlow never frees a graph's memory, so dropping an old graph makes no room for a new one.
    The number of compiles is limited instead.
    """

    def __init__(
        self,
        job: Job,
        layout: Layout,
        variables: Variables,
        scaling: GraphScaling,
        state: TrainingState,
    ) -> None:
        self._job, self._variables, self._state = job, variables, state
        self._parts = job, layout, variables, scaling
        self.compiled: list[tuple[Hashable, CompiledGraph]] = []
        self._compiles: Counter[bool] = Counter()
        """By whether the graph trains."""

    def find(self, feed: Feed, inputs: tuple[flow.Tensor, ...], trains: bool) -> CompiledGraph:
        """Return the program for this step, which may have to be compiled. It is collective."""
        signature = self._signature(feed, trains)
        own = [
            number
            for number, (known, program) in enumerate(self.compiled)
            if known == signature and program.graph.is_current()
            if not program.updates or program.updates.fit(self._state.counts)
        ]
        if common := set(own).intersection(*all_gather_json(own, self._job.mesh.world_group)):
            return self.compiled[max(common)][1]
        if self._compiles[trains] >= MOST_COMPILES:
            raise TooManyGraphs(
                f"OneFlow has compiled {MOST_COMPILES} graphs, one for each shape of batch and "
                "each state of the Python values that a step reads, and never frees their memory. "
                "Pad batches to a few shapes, and pass numbers that change in the batch."
            )
        own_reason = outside_reads(Snapshot(model=self._job.model, loss_fn=self._job.loss_fn))
        for reason in filter(None, all_gather_json(own_reason, self._job.mesh.world_group)):
            raise NotCompilable(f"A graph cannot hold the step: {reason}.")
        before = self._state.layouts()
        lifetime.destroy_unused(self._job.mesh.world_group)
        wake_without_preempting()  # this may not be the thread that imported the backend
        with lifetime.collector_paused():
            program = self._compile(feed, inputs, trains)
        if self._job.mesh.world_size > 1:
            lifetime.hold(program.graph)
        self._compiles[trains] += 1
        if not before.items() <= self._state.layouts().items():
            self.compiled.clear()  # they would go on using a tensor's old memory
        self.compiled.append((signature, program))
        return program

    def _signature(self, feed: Feed, trains: bool) -> Hashable:
        """What a graph bakes in: shapes, a batch's constants and the optimizer's settings."""
        described = [(x.shape, x.dtype, feed.is_split) for x in feed.arrays]
        groups = tuple(group.form for group in self._job.optimization.groups) if trains else None
        return groups, len(feed.shares), repr(feed.batch.with_arrays(described))

    def _compile(self, feed: Feed, inputs: tuple[flow.Tensor, ...], trains: bool) -> CompiledGraph:
        arguments = *self._parts, feed.batch, len(feed.shares), trains
        if not trains:
            graph = StepGraph(*arguments)
            with private.compiling(graph, *inputs) as native_job:
                separate_seeds(JobEditor(native_job), self._job.mesh)
            return CompiledGraph(graph, Audit(self._job, graph.draws))
        with contextlib.suppress(DanglingCast):
            return self._compile_training(StepGraph(*arguments), inputs)
        return self._compile_training(StepGraph(*arguments, fuse_cast_scale=False), inputs)

    def _compile_training(self, graph: StepGraph, inputs: tuple[flow.Tensor, ...]) -> CompiledGraph:
        self._state.give_to(graph)
        with private.compiling(graph, *inputs) as native_job:
            editor = JobEditor(native_job)
            separate_seeds(editor, self._job.mesh)
            expose_norm(editor)
            updates = Updates(self._job, self._variables, editor, self._state.counts)
        self._state.take_from(graph)
        return CompiledGraph(
            graph,
            Audit(self._job, graph.draws),
            updates,
            private.generated_state(graph).get(STEP_NUMBERS),
        )
