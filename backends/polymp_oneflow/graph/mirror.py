"""Keeping a model's own tensors and the graph's variables equal."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import oneflow as flow

from polymp.engine.job import Job
from polymp.native import walking
from polymp.native.arrays import nbytes, numel
from polymp.parallel.stages import release
from polymp.registry import backend
from polymp_oneflow.graph.layout import assign_, local_part
from polymp_oneflow.graph.variables import Variable, Variables


class Mirror:
    """Copies the model's values to the variables before a graph runs, and back after it.

    The user may write to the model at any time, and OneFlow's tensors have no version counter that
    would tell. Most pairs share their memory, and a copy between those moves no byte. All methods
    but `weight_bytes` are collective.
    """

    def __init__(self, job: Job, variables: Variables) -> None:
        self._job, self._variables = job, variables
        self._shards: set[Variable] = set()
        """Those whose parameter holds just this rank's flat shard, under ZeRO 3."""
        self._freed: set[Variable] = set()
        """Those whose parameter is empty, because they live on another stage."""

    def read_model(self) -> list[Variable]:
        """Give the variables the model's values. Returns those whose tensor has another shape."""
        misfits, copy_ = [], backend().tensors.copy_
        for variable in self._variables:
            tensor, stored = variable.model_tensor, variable.stored
            if variable in self._shards and tensor.shape == (numel(stored),):
                if numel(stored):
                    copy_(stored, tensor.reshape(stored.shape))
            elif not (tensor.shape == variable.shape or self._is_freed(variable)):
                misfits.append(variable)
            elif variable.is_resharded and self._job.mesh.tp_size > 1:
                own = tensor if self._lives_here(variable) else _zeros_like(variable)
                assign_(variable.value, self._variables.spread_like(variable, own))
            elif self._lives_here(variable):
                copy_(stored, self._own_part(variable) if variable.is_resharded else tensor)
        return misfits

    def write_model(self, changed: list[Variable]) -> None:
        """Give the model the values of the variables that have changed."""
        copy_ = backend().tensors.copy_
        for variable in changed:
            tensor = variable.model_tensor
            if variable.is_resharded and self._job.zero == 3 and variable.slot.is_parameter:
                self._keep_shard(variable)
                continue
            # Every rank takes part in a change of layout, even one outside the variable's stage.
            values = variable.local(variable.value) if variable.is_resharded else variable.stored
            if self._lives_here(variable):
                copy_(tensor, values)

    def shrink_model(self) -> None:
        """Free what the model need not hold on this rank: other stages' and ranks' weights."""
        for variable in self._variables:
            if not variable.slot.is_parameter:
                continue
            if variable.is_resharded and self._job.zero == 3:
                self._keep_shard(variable)
            elif not self._lives_here(variable):
                self._free(variable)

    def restore_model(self) -> list[Variable]:
        """Give the model all its values back, on every stage. Returns as `read_model` does."""
        misfits, tensors = self.read_model(), backend().tensors
        for variable in self._variables:
            if variable in misfits or not (variable in self._shards or self._job.stages.count > 1):
                continue
            values = self.on_every_stage(variable, variable.value)
            if variable.model_tensor.shape == variable.shape:
                tensors.copy_(variable.model_tensor, values)
            else:
                _replace_values(variable.model_tensor, values)
        for variable in self._shards | self._freed:
            walking.unmark_sharded(variable.slot.owner)
        self._shards, self._freed = set(), set()
        return misfits

    @contextlib.contextmanager
    def whole_model(self) -> Iterator[None]:
        """Let the model run eagerly on each rank. A graph's step also gathers all its weights."""
        was_shrunk = bool(self._shards or self._freed)
        self.restore_model()
        try:
            yield
        finally:
            if was_shrunk:
                self.shrink_model()

    def on_every_stage(self, variable: Variable, value: flow.Tensor) -> flow.Tensor:
        """Return this tensor rank's part of a variable, or of a moment of it, on any stage."""
        local = variable.local(value)
        if self._job.stages.count == 1:
            return local
        own = local if self._lives_here(variable) else _zeros_like(variable)
        return self._job.mesh.pp_group.broadcast(own, variable.stages[0])

    def weight_bytes(self) -> int:
        parameters = [variable for variable in self._variables if variable.slot.is_parameter]
        apart = [v for v in parameters if v.is_resharded and v not in self._shards]
        held = [*(local_part(v.value) for v in apart), *(v.tensor for v in parameters)]
        return sum(map(nbytes, held))

    def _lives_here(self, variable: Variable) -> bool:
        return variable.stages[0] == self._job.mesh.pp_rank

    def _own_part(self, variable: Variable) -> flow.Tensor:
        """Cut this data rank's shard from the model's tensor. `to_global` would broadcast it."""
        mesh, tensor = self._job.mesh, variable.model_tensor
        dim = next(at for at in range(tensor.ndim) if variable.value.sbp[0] == flow.sbp.split(at))
        size, extra = divmod(tensor.shape[dim], mesh.dp_size)
        start = size * mesh.dp_rank + min(extra, mesh.dp_rank)
        with flow.no_grad():
            return tensor.narrow(dim, start, size + (mesh.dp_rank < extra)).clone()

    def _is_freed(self, variable: Variable) -> bool:
        return variable in self._freed and not numel(variable.tensor)

    def _keep_shard(self, variable: Variable) -> None:
        """An elementwise change to the parameter, such as `clamp_`, then still takes effect."""
        walking.mark_sharded(variable.slot.owner)
        stored = variable.stored
        _replace_values(variable.tensor, stored.reshape(numel(stored)))
        self._shards.add(variable)

    def _free(self, variable: Variable) -> None:
        if not self._is_freed(variable):
            release(variable.slot)
            self._freed.add(variable)


def _replace_values(tensor: flow.Tensor, values: flow.Tensor) -> None:
    tensors = backend().tensors
    tensors.set_storage_(tensor, tensors.cast(values, tensors.dtype(tensor)))


def _zeros_like(variable: Variable) -> flow.Tensor:
    tensors = backend().tensors
    dtype, device = tensors.dtype(variable.value), tensors.device(variable.tensor)
    return tensors.full(variable.shape, 0, dtype, device)
