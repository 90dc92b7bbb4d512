"""The graph engine: it compiles a graph for each kind of step, and all share one state."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import oneflow as flow

from polymp import tensor
from polymp.distributed import stalls
from polymp.distributed.messages import all_gather_json
from polymp.engine import prediction
from polymp.engine.batches import GlobalBatch
from polymp.engine.contract import CheckpointSource, EngineReport, Observer, StateShard, StepOutcome
from polymp.engine.job import Job
from polymp.errors import SetupError
from polymp.interfaces.compiler import NotCompilable
from polymp.interfaces.types import Tensor
from polymp.native.patching import Patches
from polymp_oneflow import private
from polymp_oneflow.backend import OneFlowBackend
from polymp_oneflow.graph.feed import Feed, make_feed
from polymp_oneflow.graph.fp8 import GraphScaling
from polymp_oneflow.graph.gradient_norm import GRADIENT_NORM
from polymp_oneflow.graph.job_editor import UPDATE_COUNT
from polymp_oneflow.graph.layout import Layout, local_part
from polymp_oneflow.graph.mirror import Mirror
from polymp_oneflow.graph.optimizers import check_optimizer
from polymp_oneflow.graph.programs import CompiledGraph, CompiledGraphs
from polymp_oneflow.graph.state import TrainingState
from polymp_oneflow.graph.step import StepGraph
from polymp_oneflow.graph.variables import Variables


class GraphEngine:
    """A `GraphEngine` of the core's contract, which runs each step as a compiled `nn.Graph`."""

    name, is_graph = "graph", True

    def __init__(self, job: Job) -> None:
        self._job, self._watchdog = job, OneFlowBackend.runtime.watchdog
        self._layout = layout = Layout(job.mesh)
        self._variables = variables = Variables(job, layout)
        self._mirror = Mirror(job, variables)
        self._scaling = GraphScaling(job, layout)
        self.state = TrainingState(job, layout, variables, self._mirror)
        self.programs = CompiledGraphs(job, layout, variables, self._scaling, self.state)

    def step(
        self, batch: GlobalBatch, lr: float, loss_scale: float, observer: Observer | None
    ) -> StepOutcome:
        check_optimizer(self._job)
        feed = make_feed(batch, self._job.mesh, self._job.micro_batch_size)
        self._read_model()
        inputs = self._inputs(feed, batch.step, trains=True)
        program = self.programs.find(feed, inputs, trains=True)
        assert program.updates
        program.audit.before_step(batch, self._mirror)
        program.set_step_numbers(program.updates.step_numbers(self.state.counts))
        counters = {name: self.state.tensors[name] for name in (UPDATE_COUNT, GRADIENT_NORM)}
        self._job.transaction.begin_update()
        self._mirror.shrink_model()  # compiling may have sharded the variables
        by_pass, amax_by_pass, read = self._run(program, inputs, counters)
        self._scaling.observe(amax_by_pass)
        if updated := read[UPDATE_COUNT][0] > self.state.updates:
            self.state.count_update(program.updates.variables)
            self._variables.count_batches(len(feed.shares))
            statistics = [variable for variable in self._variables if variable.is_statistic]
            self._mirror.write_model([*program.updates.variables, *statistics])
        means = _weighted(by_pass, feed.shares)
        program.audit.after_step(means["loss"])
        return StepOutcome(means, read[GRADIENT_NORM][0], updated)

    def evaluate(self, batch: GlobalBatch, observer: Observer | None = None) -> StepOutcome:
        feed = make_feed(batch, self._job.mesh, self._job.micro_batch_size)
        self._read_model()
        totals: Counter[Any] = Counter()
        audit = None
        for one_pass in feed.passes():  # only a training graph cuts its input by itself
            inputs = self._inputs(one_pass, batch.step, trains=False)
            program = self.programs.find(one_pass, inputs, trains=False)
            if not audit:
                audit = program.audit
                audit.before_step(batch, self._mirror)
            values, *_ = self._run(program, inputs, {})
            totals.update(_weighted(values, one_pass.shares))
        if audit:
            audit.after_step(totals["loss"])
        return StepOutcome(dict(totals))

    def predict(self, function: prediction.PredictFunction, batch: GlobalBatch) -> list[Any]:
        """Run eagerly on whole weights, since the function may read values or return anything."""
        job = self._job
        with self._mirror.whole_model():
            casts = Patches(job.model, job.casting.patch)
            return prediction.predict(job, function, batch.micro_batches, casts)

    @contextlib.contextmanager
    def reading_weights(self) -> Iterator[Callable[[Tensor], Tensor]]:
        with self._mirror.whole_model():
            yield lambda tensor: tensor

    def state_dict(self) -> dict[str, Tensor]:
        self._mirror.read_model()
        return self._job.stages.state_dict(self._variables.current)

    def state_shards(self, moments: bool) -> Iterator[StateShard]:
        self._mirror.read_model()
        return self.state.state_shards(moments)

    def update_counts(self) -> dict[str, int]:
        return self.state.update_counts()

    def prepare_load(self, saved: CheckpointSource) -> Callable[[], None]:
        return self.state.prepare_load(saved)

    def report(self) -> EngineReport:
        return EngineReport(self._mirror.weight_bytes(), None, self.state.optimizer_bytes(), [""])

    def release(self) -> CheckpointSource:
        return self.state.handover(without=self._mirror.restore_model())

    def _read_model(self) -> None:
        if misfits := self._mirror.read_model():
            raise NotCompilable(f"A graph cannot follow the new shape of {misfits[0].slot.name}.")

    def _inputs(self, feed: Feed, step: int, trains: bool) -> tuple[flow.Tensor, ...]:
        layout = self._layout
        weights = tensor(feed.shares)
        sbp = layout.by_rows if feed.is_split else layout.whole
        scales = self._scaling.inputs(passes=len(feed.shares))
        arrays = (layout.spread(x, sbp) for x in feed.arrays)
        keys = self._job.dropout.keys(step, itertools.chain(*feed.rows), trains)
        weights, keys = (layout.spread(x, layout.whole) for x in (weights, keys))
        return weights, keys, scales, *arrays

    def _run(
        self,
        program: CompiledGraph,
        inputs: tuple[flow.Tensor, ...],
        counters: dict[str, flow.Tensor],
    ) -> list[dict[str, list[float]]]:
        """By pass, the loss with its metrics and the FP8 amax values; and the counters."""
        with self._watchdog.timing("a step of the graph"):
            *outputs, offenders = run_with_ranks(program.graph, inputs)
            *results, found = self._read(*outputs, counters, offenders)
        worst = [max(values, key=abs) for values in found.values()]
        if complaint := program.graph.index_checks.complaint(worst):
            if program.updates:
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


@stalls.waits_for_ranks
def run_with_ranks(graph: StepGraph, inputs: tuple[flow.Tensor, ...]) -> Any:
    """Run the graph to its end, which every other rank must do too."""
    private.synchronize()  # a graph does not wait for writes to the variables that OneFlow added
    outputs = graph(*inputs)
    private.synchronize()
    return outputs


def _weighted(by_pass: dict[str, list[float]], shares: list[float]) -> dict[str, float]:
    return {
        key: sum(share * value for share, value in zip(shares, values, strict=True) if share)
        for key, values in by_pass.items()
    }
