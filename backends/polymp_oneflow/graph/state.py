"""The variables that OneFlow adds to a training graph: moments, counters and the loss scale."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
import oneflow as flow

from polymp import tensor
from polymp.engine.contract import CheckpointSource, StateShard
from polymp.engine.job import Job
from polymp.interfaces.types import Array, Tensor
from polymp.native.arrays import exact_array, nbytes
from polymp.registry import backend
from polymp_oneflow import private
from polymp_oneflow.graph.handover import Handover, WeightState
from polymp_oneflow.graph.job_editor import UPDATE_COUNT
from polymp_oneflow.graph.layout import Layout, assign_, local_part
from polymp_oneflow.graph.mirror import Mirror
from polymp_oneflow.graph.optimizers import STEP_NUMBERS
from polymp_oneflow.graph.variables import Variable, Variables

_ANY_GRAPH = "<graph>"
_SCALER = f"System-Train-DynamicLossScale-{_ANY_GRAPH}"
_SUFFIXES = {"exp_avg": "m", "exp_avg_sq": "v", "momentum_buffer": "momentum"}


class TrainingState:
    """The optimizer state, update count and loss scale, which all graphs of an engine share."""

    def __init__(self, job: Job, layout: Layout, variables: Variables, mirror: Mirror) -> None:
        self._job, self._layout, self._variables, self._mirror = job, layout, variables, mirror
        self.tensors: dict[str, flow.Tensor] = {}
        """The state under OneFlow's names, with `_ANY_GRAPH` in place of the graph's own name."""
        self.updates = 0
        self.counts: dict[Variable, int] = {}
        """How often each weight was updated. One that never was is left out."""
        self._in_use: set[str] = set()
        """The names of the `tensors` whose memory a graph uses."""

    def give_to(self, graph: flow.nn.Graph) -> None:
        """Load the state into a graph that is about to compile, under that graph's name."""
        graph.load_state_dict(
            {k.replace(_ANY_GRAPH, graph.name): v for k, v in self.tensors.items()}
        )

    def take_from(self, graph: flow.nn.Graph) -> None:
        """Adopt the variables of a graph that has just compiled, which its steps will update."""
        for name, variable in private.generated_state(graph).items():
            if name != STEP_NUMBERS:  # each graph has its own
                shared_name = name.replace(graph.name, _ANY_GRAPH)
                self.tensors[shared_name] = variable
                self._in_use.add(shared_name)

    def layouts(self) -> dict[str, object]:
        """Return the SBP of every tensor that graphs share, which compiling one may change."""
        shared = self.tensors | {variable.name: variable.value for variable in self._variables}
        return {
            name: each.is_global and (each.placement, each.sbp) for name, each in shared.items()
        }

    def count_update(self, updated: list[Variable]) -> None:
        self.updates += 1
        for variable in updated:
            self.counts[variable] = self.counts.get(variable, 0) + 1

    def optimizer_bytes(self) -> int:
        moments = (
            moment for variable in self._variables for moment in self._moments(variable).values()
        )
        return sum(nbytes(local_part(moment)) for moment in moments)

    def update_counts(self) -> dict[str, int]:
        return {variable.slot.name: count for variable, count in self.counts.items()}

    def state_shards(self, with_moments: bool) -> Iterator[StateShard]:
        """Yield this rank's flat shards of the weights and, if asked, of their moments.

        One tensor at a time is gathered over the data ranks, each of which takes an equal range.
        """
        mesh = self._job.mesh
        for variable in self._variables:
            if not variable.slot.persistent:
                continue
            moments = self._moments(variable) if with_moments and variable in self.counts else {}
            for role, value in {"weight": variable.value, **moments}.items():
                flat = exact_array(variable.local(value)).reshape(-1)
                start, stop = (
                    len(flat) * n // mesh.dp_size for n in (mesh.dp_rank, mesh.dp_rank + 1)
                )
                yield StateShard(variable.model_tensor, role, start, flat[start:stop])
        for slot in self._variables.left_out:
            if slot.persistent and mesh.dp_rank == 0:
                yield StateShard(slot.tensor, "weight", 0, exact_array(slot.tensor).reshape(-1))

    def handover(self, without: list[Variable]) -> Handover:
        """Gather the optimizer's state on the host, on every rank. It is collective."""
        states = []
        for variable in self._variables:
            if variable in self.counts and variable not in without:
                moments = {
                    role: exact_array(self._mirror.on_every_stage(variable, moment)).flatten()
                    for role, moment in self._moments(variable).items()
                }
                states.append(WeightState(variable.tensor, self.counts[variable], moments))
        return Handover(self.updates, states)

    def prepare_load(self, saved: CheckpointSource) -> Callable[[], None]:
        """Read and check a checkpoint, and return the function that then applies it."""
        trained = {id(weight.tensor) for weight in self._job.weights}
        counts = {v: saved.updates_of(v.tensor) for v in self._variables if id(v.tensor) in trained}
        loaded = [
            (variable, role, self._read(saved, variable, role))
            for variable in self._variables
            for role in ("weight", *(self._job.optimization.moments if variable in counts else ()))
            if saved.has(variable.model_tensor, role) or _name(variable, role) in self.tensors
        ]
        counters = [
            (slot.tensor, saved.read(slot.tensor, "weight", 0, 1))
            for slot in self._variables.counters
            if saved.has(slot.tensor)
        ]

        def commit() -> None:
            for variable, role, values in loaded:
                local = tensor(values, backend().tensors.dtype(variable.value))
                spread = self._variables.spread_like(variable, local)
                if role == "weight":
                    assign_(variable.value, spread)
                    self._mirror.write_model([variable])
                else:
                    self._set(_name(variable, role), spread)
            for counter, values in counters:
                backend().tensors.copy_(counter, tensor(values.reshape(counter.shape)))
            self.counts = {variable: count for variable, count in counts.items() if count}
            self.set_counters(saved.updates)

        return commit

    def _read(self, saved: CheckpointSource, variable: Variable, role: str) -> Array:
        """Read a weight or a moment, or return zeros if it is another stage's or was not saved."""
        own, shape = variable.model_tensor, variable.shape
        if variable.stages[0] == self._job.mesh.pp_rank and saved.has(own, role):
            return saved.read(own, role, 0, math.prod(shape)).reshape(shape)
        return np.broadcast_to(np.float32(0), shape)

    def set_counters(self, updates: int) -> None:
        """Set the graph's update count, and give it the job's current loss scale."""
        self.updates, scaler = updates, self._job.scaler
        counters: dict[str, Tensor] = {UPDATE_COUNT: tensor([updates])}
        if scaler:
            counters[f"{_SCALER}-LossScale"] = tensor([scaler.value])
            counters[f"{_SCALER}-GoodStepCounter"] = tensor([scaler.good_steps])
        for name, value in counters.items():
            self._set(name, self._layout.everywhere(value))

    def _set(self, name: str, value: flow.Tensor) -> None:
        if name in self._in_use:
            assign_(self.tensors[name], value)
        else:
            self.tensors[name] = value

    def _moments(self, variable: Variable) -> dict[str, flow.Tensor]:
        names = {role: _name(variable, role) for role in self._job.optimization.moments}
        return {role: self.tensors[name] for role, name in names.items() if name in self.tensors}


def _name(variable: Variable, role: str) -> str:
    """Return OneFlow's name for one of a variable's moments."""
    return f"{variable.name}-{_SUFFIXES.get(role)}"
