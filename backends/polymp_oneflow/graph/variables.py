"""The graph's variables, which share their memory with the model's own tensors.

A graph holds these rather than the model. It would wrap the model's layers in proxies, which
bypass their hooks and polymp's precision casts.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import oneflow as flow

from polymp.engine.job import Job
from polymp.interfaces.types import HALF_DTYPES, Tensor
from polymp.native import walking
from polymp.native.arrays import numel
from polymp.registry import backend
from polymp.weights.entries import COUNTER
from polymp_oneflow.graph.layout import Layout, local_part
from polymp_oneflow.tensors import detached

_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True, eq=False)
class Variable:
    """One parameter or buffer of the model as a graph holds it, under the attribute `key`."""

    key: str
    slot: walking.Slot
    tensor: flow.Tensor
    """The model's tensor from which it was made."""
    shape: tuple[int, ...]
    """The shape that the model expects on this tensor rank."""
    value: flow.Tensor
    stages: list[int]
    """The pipeline stages that use the variable, which lives on the first of them."""
    sbp: list[flow.sbp.sbp]
    """The layout that the model expects. ZeRO and automatic parallelism give `value` another."""
    flattened: bool
    """Whether each tensor rank's part is stored flat and padded."""

    @property
    def name(self) -> str:
        """OneFlow's name for it in a graph."""
        return f"variables.{self.key}"

    @property
    def model_tensor(self) -> flow.Tensor:
        """The model's tensor today. A new buffer in the old one's place counts as a new value."""
        current = None if self.slot.is_parameter else self.slot.table.get(self.slot.key)
        return self.tensor if current is None else current

    @property
    def stored(self) -> flow.Tensor:
        """The memory that a graph uses for it on this rank."""
        return local_part(self.value.detach())

    @property
    def is_statistic(self) -> bool:
        """Whether it belongs to a batch norm, whose operator really changes it in place."""
        return self.slot.key in _STATISTICS

    @property
    def is_resharded(self) -> bool:
        """Whether its layout differs from the model's tensor's, so that they share no memory."""
        return bool(self.flattened or (self.value.is_global and list(self.value.sbp) != self.sbp))

    def local(self, value: flow.Tensor) -> flow.Tensor:
        """Return this rank's part of the variable, or of a moment of it, in the model's layout.

        Every rank calls it.
        """
        part = local_part(detached(value), self.sbp)
        if self.flattened and numel(part):
            return part.narrow(0, 0, math.prod(self.shape)).reshape(self.shape)
        return part

    def expected(self, traced: flow.Tensor) -> flow.Tensor:
        """Convert the variable's global tensor, inside a graph, to the model's layout."""
        traced, shape, split = traced.to_global(sbp=self.sbp), self.shape, self.slot.split
        if not self.flattened:
            return traced
        # ZeRO carries its shards on through operators of one input, and would split the rows below.
        whole = [flow.sbp.broadcast] * len(self.sbp)
        traced = traced * flow.ones(1, dtype=traced.dtype, placement=traced.placement, sbp=whole)
        if split is None:
            return traced.narrow(0, 0, math.prod(shape)).reshape(shape)
        rows = traced.reshape(split.group.size, -1).narrow(1, 0, math.prod(shape))
        order = [*range(1, split.dim + 1), 0, *range(split.dim + 1, len(shape) + 1)]
        side_by_side = rows.reshape(split.group.size, *shape).permute(order)
        return side_by_side.reshape(*shape[: split.dim], -1, *shape[split.dim + 1 :])


class Variables:
    """All of a model's variables, registered on the module `holder` for graphs to share."""

    def __init__(self, job: Job, layout: Layout) -> None:
        self._job, self._layout = job, layout
        self.holder = flow.nn.Module()
        self._by_id: dict[int, Variable] = {}
        slots, requires_grad = walking.distinct(job.stages.slots), backend().autograd.requires_grad
        self.counters = [slot for slot in slots if slot.key == COUNTER]
        self.left_out = [slot for slot in slots if slot.key == COUNTER or not numel(slot.tensor)]
        """The slots without a variable. A graph would not count, and aborts on an empty tensor."""
        for slot in slots:
            if slot not in self.left_out:
                self._adopt(slot, slot.is_parameter and requires_grad(slot.tensor))
        self._slot_variables = [
            (slot, self._by_id.get(id(slot.tensor))) for slot in job.stages.slots
        ]

    def __iter__(self) -> Iterator[Variable]:
        return iter(self._by_id.values())

    def spread_like(self, variable: Variable, local: flow.Tensor) -> flow.Tensor:
        """Build a global tensor from the ranks' parts, as the inverse of `Variable.local`.

        The result is global even in a single process.
        """
        local = backend().tensors.cast(detached(local), backend().tensors.dtype(variable.value))
        stored = self._padded(local) if variable.flattened else local.contiguous()
        placement = self._layout.placements[variable.stages[0]]
        return stored.to_global(placement, variable.sbp, check_meta=False)

    def smallest_shard(self) -> int:
        """Return the size below which ZeRO must not shard, since it aborts on norm statistics."""
        sizes = [numel(v.value) for v in self._by_id.values() if v.is_statistic]
        return max(sizes, default=0) + 1

    def read(self, proxy: Any, stage: int, passes: int) -> dict[Variable, flow.Tensor]:
        """Return the traced values of a stage's variables, given the graph's proxy of `holder`."""
        found = (variable for variable in self._by_id.values() if variable.stages[0] == stage)
        return {
            variable: self._traced_value(variable, getattr(proxy, variable.key), passes)
            for variable in found
        }

    def placed(self, read: dict[Variable, flow.Tensor]) -> list[tuple[walking.Slot, Any]]:
        """Pair each of the model's slots with the value that it gets while a graph traces it."""
        # A graph drops the in-place add to a batch counter, so `count_batches` does it instead.
        return [
            (slot, variable and read[variable])
            for slot, variable in self._slot_variables
            if variable or slot.key == COUNTER
        ]

    def tied_into(self, stage: int, read: dict[Variable, flow.Tensor]) -> list[tuple[Any, Any]]:
        """Pair the slots that are tied to an earlier stage with their values, sent to this one."""
        tied = (
            tied_variable
            for tied_variable in self._by_id.values()
            if stage in tied_variable.stages[1:]
        )
        sent = {
            tied_variable: self._layout.moved(read[tied_variable], stage) for tied_variable in tied
        }
        return [
            (slot, sent[variable]) for slot, variable in self._slot_variables if variable in sent
        ]

    def count_batches(self, passes: int) -> None:
        """Advance the batch norms' counters, which a graph does not update."""
        for slot in self.counters:
            if slot.owner.training:
                counter: flow.Tensor = slot.tensor
                counter.add_(passes)

    def current(self, tensor: Tensor) -> Tensor:
        """Return this rank's up-to-date value for one of the model's tensors."""
        variable = self._by_id.get(id(tensor))
        if variable is None or not variable.is_resharded:
            return tensor
        return variable.local(variable.value)

    def _traced_value(self, variable: Variable, traced: flow.Tensor, passes: int) -> flow.Tensor:
        """Return what the model sees of a variable in a trace, for a step of `passes` passes."""
        if variable.is_statistic:
            return traced
        tensors = backend().tensors
        if tensors.dtype(traced) in HALF_DTYPES:  # frozen weights; few operators take these formats
            traced = tensors.cast(traced, "float32")
        elif traced.is_global:  # sending a variable itself to other ranks aborts the process
            traced = (traced * 1).to(traced.dtype)
        if variable.is_resharded:
            traced = variable.expected(traced)
        if passes == 1 or not traced.requires_grad:
            return traced
        # The graph will divide by the passes. Making up for that on the loss instead would make
        # fp16 overflow sooner than on other backends.
        return backend().autograd.custom_gradient(traced, lambda x: x * 1, lambda g: g * passes)

    def _padded(self, local: flow.Tensor) -> flow.Tensor:
        ranks = self._layout.mesh.dp_size * self._layout.mesh.tp_size
        return flow.cat([local.flatten(), local.new_zeros(ranks - numel(local) % ranks)])

    def _adopt(self, slot: walking.Slot, trainable: bool) -> None:
        """Make a variable for one of the model's tensors, sharing its memory where possible."""
        model_tensor: flow.Tensor = slot.tensor
        key = f"{len(self._by_id)}_" + re.sub(r"\W", "_", slot.name, flags=re.ASCII)
        stages = self._job.stages.holders(model_tensor)
        local, mesh = detached(model_tensor).contiguous(), self._layout.mesh
        # OneFlow aborts when it broadcasts half precision, so several ranks hold a float32 copy.
        widened = self._layout.is_global and backend().tensors.dtype(local) in HALF_DTYPES
        if widened:
            local = backend().tensors.cast(local, "float32")
        tp_dim = slot.split.dim if slot.split else None
        shape, flattened, ranks = tuple(local.shape), False, mesh.dp_size * mesh.tp_size
        shards_twice = self._job.zero and slot.is_parameter and min(mesh.dp_size, mesh.tp_size) > 1
        if shards_twice and any(size % ranks for size in local.shape):
            # On two axes, a transfer may split any dimension over all ranks, and must do it evenly.
            tp_dim, flattened = 0 if slot.split else None, True
            local = self._padded(local)
        sbp = self._layout.sbp(tp_dim=tp_dim)
        value = self._layout.spread(local, sbp, stages[0])
        if stages[0] == mesh.pp_rank and not (flattened or widened):
            model_tensor.data = local_part(value)
        if trainable:
            self.holder.register_parameter(key, flow.nn.Parameter(value))
        else:
            self.holder.register_buffer(key, value)
        self._by_id[id(model_tensor)] = Variable(
            key, slot, model_tensor, shape, getattr(self.holder, key), stages, sbp, flattened
        )
