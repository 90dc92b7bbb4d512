"""The graph engine: it compiles a graph for each kind of step, and all share one state."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable

import numpy as np
import oneflow as flow

from polymp import layers, tensor
from polymp.arrays import nbytes
from polymp.interfaces.engine import Outcome
from polymp.interfaces.types import Tensor
from polymp.parallel.splits import gathered
from polymp.training.batches import SharedBatch
from polymp.training.job import Job
from polymp_oneflow import private
from polymp_oneflow.graph.feed import Feed, make_feed
from polymp_oneflow.graph.layout import Layout
from polymp_oneflow.graph.step import DanglingCast, StepGraph
from polymp_oneflow.graph.variables import Variables

_GRAPHS_KEPT = 8
_UPDATE_COUNT = "System-Train-TrainStep"
_ANY_GRAPH = "<graph>"


class GraphEngine:
    """Implements `polymp.interfaces.engine.Engine`."""

    name = "graph"

    def __init__(self, job: Job) -> None:
        self._job = job
        self._layout = Layout(job.mesh)
        self._variables = Variables(job, self._layout)
        self.graphs: dict[Hashable, StepGraph] = {}
        self.state: dict[str, flow.Tensor] = {}
        """Moments, counters and the loss scale, under OneFlow's names."""
        self._updates = 0

    def step(self, batch: SharedBatch, lr: float, loss_scale: float) -> Outcome:
        feed = make_feed(batch, self._layout, self._job.micro_batch_size)
        values = self._run(feed, trains=True)
        self._variables.count_batches(len(feed.shares))
        updates, before = int(self._read(_UPDATE_COUNT)), self._updates
        self._updates = updates
        return Outcome(values, self._read(private.GRADIENT_NORM), updates > before)

    def evaluate(self, batch: SharedBatch) -> Outcome:
        feed = make_feed(batch, self._layout, self._job.micro_batch_size)
        # Only a training graph cuts its input into passes.
        totals: dict[str, float] = {}
        for one_pass in feed.passes(self._layout):
            for key, value in self._run(one_pass, trains=False).items():
                totals[key] = totals.get(key, 0.0) + value
        return Outcome(totals)

    def state_dict(self) -> dict[str, Tensor]:
        found = self._variables.slots
        return {slot.name: gathered(slot.tensor, slot.split) for slot in found if slot.persistent}

    def optimizer_bytes(self) -> int:
        moments = [v for name, v in self.state.items() if name.endswith(("-m", "-v", "-momentum"))]
        return sum(nbytes(moment.to_local() if moment.is_global else moment) for moment in moments)

    def _run(self, feed: Feed, trains: bool) -> dict[str, float]:
        # A graph divides the gradients by the number of passes.
        weights = tensor(np.multiply(feed.shares, len(feed.shares)))
        inputs = self._layout.spread(weights, self._layout.whole), *feed.arrays
        graph = self.graphs.pop(self._signature(feed, trains), None)
        if graph is None:
            graph = self._compile(feed, inputs, trains)
        self.graphs[self._signature(feed, trains)] = graph
        outputs = graph(*inputs)
        private.synchronize()
        return {
            key: math.fsum(
                share * value
                for share, value in zip(
                    feed.shares, self._layout.collect(each).tolist(), strict=True
                )
                if share
            )
            for key, each in outputs.items()
        }

    def _signature(self, feed: Feed, trains: bool) -> Hashable:
        """What a graph bakes in: shapes, constants, and the layers' modes and plain settings."""
        settings = [
            value
            for layer in layers.distinct_layers(self._job.model)
            for value in vars(layer).values()
            if isinstance(value, (int, float, str))
        ]
        described = [(x.shape, x.dtype, x.is_global and x.sbp) for x in feed.arrays]
        return trains, len(feed.shares), repr(feed.batch.with_arrays(described)), repr(settings)

    def _compile(self, feed: Feed, inputs: tuple[flow.Tensor, ...], trains: bool) -> StepGraph:
        if len(self.graphs) >= _GRAPHS_KEPT:
            del self.graphs[next(iter(self.graphs))]
            warnings.warn(
                f"OneFlow has compiled more than {_GRAPHS_KEPT} graphs, one for each shape of "
                'batch. Pad batches to a few shapes, or use Trainer(engine="eager").',
                stacklevel=1,
            )
        arguments = self._job, self._layout, self._variables, feed.batch, len(feed.shares), trains
        if not trains:
            return StepGraph(*arguments)
        try:
            return self._with_state(StepGraph(*arguments), inputs)
        except DanglingCast:
            pass
        return self._with_state(StepGraph(*arguments, fuse_cast_scale=False), inputs)

    def _with_state(self, graph: StepGraph, inputs: tuple[flow.Tensor, ...]) -> StepGraph:
        """Compile onto the shared state. The loss scale's name contains the graph's own."""
        graph.load_state_dict({k.replace(_ANY_GRAPH, graph.name): v for k, v in self.state.items()})
        private.compile_with_gradient_norm(graph, *inputs)
        for name, variable in private.generated_state(graph).items():
            self.state[name.replace(graph.name, _ANY_GRAPH)] = variable
        return graph

    def _read(self, name: str) -> float:
        return self._layout.collect(self.state[name]).item()
