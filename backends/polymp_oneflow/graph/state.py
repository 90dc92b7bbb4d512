"""The variables that OneFlow adds to a training graph: moments, counters and the loss scale."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
import oneflow as flow

from polymp import tensor
from polymp.engine.contract import CheckpointSource, StateShard
from polymp.engine.job import Job
from polymp.interfaces.compiler import NotCompilable
from polymp.interfaces.types import Array, Tensor
from polymp.native import walking
from polymp.native.arrays import exact_array, nbytes
from polymp.optim.optimizers import AdamW
from polymp.registry import backend
from polymp.support import listing
from polymp_oneflow import private
from polymp_oneflow.graph.gradient_norm import UPDATE_COUNT
from polymp_oneflow.graph.layout import Layout, assign_, local_part
from polymp_oneflow.graph.variables import Variable, Variables

_ANY_GRAPH = "<graph>"
_SCALER = f"System-Train-DynamicLossScale-{_ANY_GRAPH}"
_SUFFIXES = {"exp_avg": "m", "exp_avg_sq": "v", "momentum_buffer": "momentum"}


class TrainingState:
    """The optimizer state, update count and loss scale, which all graphs of an engine share."""

    def __init__(self, job: Job, layout: Layout, variables: Variables) -> None:
        self._job, self._layout, self._variables = job, layout, variables
        self.tensors: dict[str, flow.Tensor] = {}
        """The state under OneFlow's names, with `_ANY_GRAPH` in place of the graph's own name."""
        self.updates = 0
        self.is_compiled = False

    def give_to(self, graph: flow.nn.Graph) -> None:
        """Load the state into a graph that is about to compile, under that graph's name."""
        graph.load_state_dict(
            {k.replace(_ANY_GRAPH, graph.name): v for k, v in self.tensors.items()}
        )

    def take_from(self, graph: flow.nn.Graph) -> None:
        """Adopt the variables of a graph that has just compiled, which its steps will update."""
        for name, variable in private.generated_state(graph).items():
            self.tensors[name.replace(graph.name, _ANY_GRAPH)] = variable
        self.is_compiled = True

    def optimizer_bytes(self) -> int:
        moments = (
            moment for variable in self._variables for moment in self._moments(variable).values()
        )
        return sum(nbytes(local_part(moment)) for moment in moments)

    def update_counts(self) -> dict[str, int]:
        """Return each weight's number of updates, by name.

        A graph keeps one count for all weights. It has no moments for a weight that it does not
        use, and such a weight is left out.
        """
        has_moments = self._job.optimizer.moments
        return {
            weight.name: self.updates
            for weight in self._job.weights
            if not has_moments or self._moments(self._variables.variable_of(weight.tensor))
        }

    def state_shards(self, with_moments: bool) -> Iterator[StateShard]:
        """Yield this rank's flat shards of the weights and, if asked, of their moments.

        One tensor at a time is gathered over the data ranks, each of which takes an equal range.
        """
        mesh = self._job.mesh
        for variable in self._variables:
            if not variable.slot.persistent:
                continue
            moments = self._moments(variable) if with_moments and self.updates else {}
            for role, value in {"weight": variable.value, **moments}.items():
                flat = exact_array(variable.local(value)).reshape(-1)
                start, stop = (
                    len(flat) * n // mesh.dp_size for n in (mesh.dp_rank, mesh.dp_rank + 1)
                )
                yield StateShard(variable.slot.tensor, role, start, flat[start:stop])
        for slot in self._variables.counters if mesh.dp_rank == 0 else ():
            yield StateShard(slot.tensor, "weight", 0, exact_array(slot.tensor).reshape(-1))

    def prepare_load(self, saved: CheckpointSource) -> Callable[[], None]:
        """Read and check a checkpoint, and return the function that then applies it."""
        self._check_counts(saved)
        trainable = {id(weight.tensor) for weight in self._job.weights}
        loaded = [
            (variable, role, self._read(saved, variable.slot, role, variable.stages[0]))
            for variable in self._variables
            for role in (
                "weight",
                *(self._job.optimizer.moments if id(variable.slot.tensor) in trainable else ()),
            )
            if saved.has(variable.slot.tensor, role) or _name(variable, role) in self.tensors
        ]
        counters = [
            (slot.tensor, saved.read(slot.tensor, "weight", 0, 1))
            for slot in self._variables.counters
            if saved.has(slot.tensor)
        ]

        def commit() -> None:
            for variable, role, values in loaded:
                local = tensor(values, backend().tensors.dtype(variable.value))
                if role == "weight":
                    self._variables.assign_(variable, local)
                else:
                    self._set(_name(variable, role), self._variables.spread_like(variable, local))
            for counter, values in counters:
                backend().tensors.copy_(counter, tensor(values.reshape(counter.shape)))
            self.set_counters(saved.updates)

        return commit

    def _read(self, saved: CheckpointSource, slot: walking.Slot, role: str, stage: int) -> Array:
        """Read a weight or a moment, or return zeros if it is another stage's or was not saved."""
        shape = self._job.stages.shapes[slot.name]
        if stage == self._job.mesh.pp_rank and saved.has(slot.tensor, role):
            return saved.read(slot.tensor, role, 0, math.prod(shape)).reshape(shape)
        return np.broadcast_to(np.float32(0), shape)

    def _check_counts(self, saved: CheckpointSource) -> None:
        weights = self._job.weights if isinstance(self._job.optimizer, AdamW) else ()
        behind = [w.name for w in weights if saved.updates_of(w.tensor) not in (0, saved.updates)]
        if behind:
            raise NotCompilable(
                f"A graph keeps one step count for Adam, but {listing.abridged(behind)} had fewer "
                "updates than the rest."
            )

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
        if self.is_compiled and name in self.tensors:
            assign_(self.tensors[name], value)
        else:
            self.tensors[name] = value

    def _moments(self, variable: Variable) -> dict[str, flow.Tensor]:
        names = {role: _name(variable, role) for role in self._job.optimizer.moments}
        return {role: self.tensors[name] for role, name in names.items() if name in self.tensors}


def _name(variable: Variable, role: str) -> str:
    """Return OneFlow's name for one of a variable's moments."""
    return f"variables.{variable.key}-{_SUFFIXES.get(role)}"
