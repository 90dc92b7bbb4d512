"""The graph engine: it compiles a graph for each kind of step, and all share one state."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import oneflow as flow

from polymp import tensor
from polymp.distributed import stalls
from polymp.distributed.messages import all_gather_json
from polymp.engine.batches import GlobalBatch
from polymp.engine.contract import CheckpointSource, EngineReport, Observer, StateShard, StepOutcome
from polymp.engine.job import Job
from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.native import walking
from polymp_oneflow import private
from polymp_oneflow.backend import OneFlowBackend
from polymp_oneflow.graph.feed import Feed, make_feed
from polymp_oneflow.graph.fp8 import GraphScaling
from polymp_oneflow.graph.gradient_norm import GRADIENT_NORM, UPDATE_COUNT, edit_job
from polymp_oneflow.graph.layout import Layout, local_part
from polymp_oneflow.graph.state import TrainingState
from polymp_oneflow.graph.step import DanglingCast, StepGraph
from polymp_oneflow.graph.variables import Variables

_GRAPHS_KEPT = 8


class GraphEngine:
    """An `Engine` that runs each step as a compiled `nn.Graph`."""

    name, is_graph = "graph", True

    def __init__(self, job: Job) -> None:
        self._job, self._watchdog = job, OneFlowBackend.runtime.watchdog
        self._layout = Layout(job.mesh)
        self._variables = Variables(job, self._layout)
        self._scaling = GraphScaling(job, self._layout)
        self.graphs: dict[Hashable, StepGraph] = {}
        self.state = TrainingState(job, self._layout, self._variables)

    def step(
        self, batch: GlobalBatch, lr: float, loss_scale: float, observer: Observer | None
    ) -> StepOutcome:
        feed = make_feed(batch, self._job.mesh, self._job.micro_batch_size)
        by_pass, amax_by_pass, read = self._run(feed, trains=True)
        self._scaling.observe(amax_by_pass)
        self._variables.count_batches(len(feed.shares))
        self._variables.update_model()
        before, self.state.updates = self.state.updates, int(read[UPDATE_COUNT][0])
        (norm,) = read[GRADIENT_NORM]
        return StepOutcome(_weighted(by_pass, feed.shares), norm, self.state.updates > before)

    def evaluate(self, batch: GlobalBatch) -> StepOutcome:
        feed = make_feed(batch, self._job.mesh, self._job.micro_batch_size)
        totals: Counter[Any] = Counter()
        for one_pass in feed.passes():  # only a training graph cuts its input by itself
            values, *_ = self._run(one_pass, trains=False)
            totals.update(_weighted(values, one_pass.shares))
        return StepOutcome(dict(totals))

    def state_dict(self) -> dict[str, Tensor]:
        return self._job.stages.state_dict(self._variables.current)

    def state_shards(self, moments: bool) -> Iterator[StateShard]:
        return self.state.state_shards(moments)

    def update_counts(self) -> dict[str, int]:
        return self.state.update_counts()

    def prepare_load(self, saved: CheckpointSource) -> Callable[[], None]:
        return self.state.prepare_load(saved)

    def report(self) -> EngineReport:
        return EngineReport(
            self._variables.weight_bytes(), None, self.state.optimizer_bytes(), [""]
        )

    def _run(self, feed: Feed, trains: bool) -> list[dict[str, list[float]]]:
        """By pass, the loss with its metrics and the FP8 amax values; and the counters."""
        layout = self._layout
        weights = tensor(feed.shares)
        sbp = layout.by_rows if feed.is_split else layout.whole
        scales = self._scaling.inputs(passes=len(feed.shares))
        arrays = (layout.spread(x, sbp) for x in feed.arrays)
        keys = self._job.mesh.random.next_keys(len(feed.shares)) if trains else [0.5]
        weights, key = (layout.spread(x, layout.whole) for x in (weights, tensor(keys, "float64")))
        inputs = weights, key, scales, *arrays
        signature = self._signature(feed, trains)
        graph = self.graphs.pop(signature, None)
        if graph is None:
            with _patient_threads():
                graph = self._compile(feed, inputs, trains)
        self.graphs[signature] = graph
        names = (UPDATE_COUNT, GRADIENT_NORM) if trains else ()
        with self._watchdog.timing("a step of the graph"):
            *outputs, offenders = run_with_ranks(graph, inputs)
            counters = {name: self.state.tensors[name] for name in names}
            *results, found = self._read(*outputs, counters, offenders)
        if complaint := graph.index_checks.complaint([max(x, key=abs) for x in found.values()]):
            if trains:
                self.state.set_counters(self.state.updates)  # the scaler took it for an overflow
            raise SetupError(complaint)
        return results

    def _read(self, *groups: dict[str, flow.Tensor]) -> list[dict[str, list[float]]]:
        """Small tensors' values on every rank, whichever ranks have them."""

        def values(tensor: flow.Tensor) -> list[float]:
            whole = [flow.sbp.broadcast] * len(tensor.sbp) if tensor.is_global else None
            return local_part(tensor, whole).numpy().reshape(-1).tolist()

        own = [{name: values(each) for name, each in group.items()} for group in groups]
        ranks = all_gather_json(own, self._job.mesh.world_group)
        return [
            {name: max((theirs[n][name] for theirs in ranks), key=len) for name in group}
            for n, group in enumerate(groups)
        ]

    def _signature(self, feed: Feed, trains: bool) -> Hashable:
        """What a graph bakes in: shapes, constants, and the layers' modes and plain settings."""
        settings = [
            value
            for layer in walking.distinct_layers(self._job.model)
            for value in vars(layer).values()
            if isinstance(value, (int, float, str))
        ]
        described = [(x.shape, x.dtype, feed.is_split) for x in feed.arrays]
        return trains, len(feed.shares), repr(feed.batch.with_arrays(described)), repr(settings)

    def _compile(self, feed: Feed, inputs: tuple[flow.Tensor, ...], trains: bool) -> StepGraph:
        if len(self.graphs) >= _GRAPHS_KEPT:
            del self.graphs[next(iter(self.graphs))]
            warnings.warn(
                f"OneFlow has compiled more than {_GRAPHS_KEPT} graphs, one for each shape of "
                'batch. Pad batches to a few shapes, or use Trainer(engine="eager").',
                stacklevel=1,
            )
        parts = self._job, self._layout, self._variables, self._scaling
        arguments = *parts, feed.batch, len(feed.shares), trains
        if not trains:
            graph = StepGraph(*arguments)
            private.compile_graph(graph, *inputs)
            return graph
        if not self.state.is_compiled:  # it may shard the variables, unnoticed by other graphs
            self.graphs.clear()
        try:
            return self._with_state(StepGraph(*arguments), inputs)
        except DanglingCast:
            pass
        return self._with_state(StepGraph(*arguments, fuse_cast_scale=False), inputs)

    def _with_state(self, graph: StepGraph, inputs: tuple[flow.Tensor, ...]) -> StepGraph:
        self.state.give_to(graph)
        private.compile_edited(graph, edit_job, *inputs)
        self.state.take_from(graph)
        return graph


@stalls.waits_for_ranks
def run_with_ranks(graph: StepGraph, inputs: tuple[flow.Tensor, ...]) -> Any:
    """Run the graph to its end, which every other rank must do too."""
    outputs = graph(*inputs)
    private.synchronize()
    return outputs


def _weighted(by_pass: dict[str, list[float]], shares: list[float]) -> dict[str, float]:
    return {
        key: sum(share * value for share, value in zip(shares, values, strict=True) if share)
        for key, values in by_pass.items()
    }


@contextlib.contextmanager
def _patient_threads() -> Iterator[None]:
    """Threads started meanwhile do not push a running thread aside when they wake.

    OneFlow starts a graph's run and only then queues it. If the graph's threads take the core and
    finish a short step in between, they pop an empty queue and the process dies.
    """
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            stack.callback(os.sched_setscheduler, 0, policy, priority)
        yield
