"""Running a framework's own optimizer in a step, and moving its state to and from the engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from polymp.distributed.messages import all_gather_json
from polymp.engine.job import Job
from polymp.errors import PolympError, SetupError
from polymp.interfaces.types import Tensor
from polymp.native.arrays import numel, to_numpy
from polymp.optim.adopted import AdoptedOptimizer
from polymp.optim.weight_groups import OptimizerState
from polymp.parallel.gradient_norm import squared_norm
from polymp.parallel.zero.stage import ParameterShard
from polymp.registry import backend

_ROUNDING = 1e-6  # ranks on unlike CPUs may differ in the last bits


def step(
    job: Job,
    native: AdoptedOptimizer,
    shards: Sequence[ParameterShard],
    factors: Mapping[int, float],
) -> None:
    """Give the weights their final gradients, as a plain loop would, and call the optimizer.

    Each shard is a whole parameter. A weight that no rank has used gets no gradient.
    """
    tensors, autograd = backend().tensors, backend().autograd
    gradients = {}
    for shard in shards:
        key = id(shard.parameter)
        if factors[key] != 1:
            tensors.scale_(shard.gradient, factors[key])
        gradients[key] = tensors.view(shard.gradient, 0, shard.parameter.shape)
    parameters = native.adapter.parameters()
    try:
        for parameter in parameters:
            autograd.set_grad(parameter, gradients.get(id(parameter)))
        native.step(job.optimization.factor)
    finally:
        for parameter in parameters:
            autograd.set_grad(parameter, None)
    # Checking after updates 1, 2, 4, 8 and so on costs next to nothing over a run.
    is_due = native.own_steps.bit_count() == 1
    if is_due and job.mesh.dp_size > 1 and not native.adapter.is_by_parameter():
        _check_replicas(job, native, shards)


def shards_of_state(
    job: Job, native: AdoptedOptimizer, spans: Mapping[int, range], copies: bool
) -> dict[str, OptimizerState]:
    """This rank's flat shards of the state that the optimizer has, by the weight's name.

    Unless it `copies`, a shard that is all of a moment may be a view of the optimizer's tensor.
    """
    found, states = native.adapter.states(job.optimization.moments), {}
    for weight in job.weights:
        if (state := found.get(id(weight.tensor))) and (span := spans.get(id(weight.tensor))):
            shape = job.stages.shapes[weight.name]
            if wrong := [tuple(each.shape) for each in state.moments if tuple(each.shape) != shape]:
                raise SetupError(
                    f"{native.name} has state of shape {wrong[0]} for {weight.name}, which is "
                    f"{shape}. It must be the state of this model, under this tensor parallel."
                )
            moments = [_shard(each, span, job.mesh.device, copies) for each in state.moments]
            states[weight.name] = OptimizerState(moments, state.updates)
    return states


def hand_over(job: Job, native: AdoptedOptimizer, states: dict[str, OptimizerState]) -> None:
    """Move whole weights' states into the optimizer. Those of weights that it lacks stay."""
    view, held = backend().tensors.view, set(map(id, native.adapter.parameters()))
    moved = {}
    for weight in job.weights:
        if id(weight.tensor) in held and (state := states.pop(weight.name, None)):
            moments = [view(each, 0, weight.tensor.shape) for each in state.moments]
            moved[id(weight.tensor)] = OptimizerState(moments, state.updates)
    native.adapter.set_states(job.optimization.moments, moved)


def _check_replicas(job: Job, native: AdoptedOptimizer, shards: Sequence[ParameterShard]) -> None:
    """An unknown optimizer may draw random numbers, which differ between the data ranks."""
    group, weights = job.mesh.dp_group, [shard.values for shard in shards]
    gaps = (each - group.broadcast(each) for each in weights)
    gap, size = (sum(to_numpy(squared_norm([x])).item() for x in each) for each in (gaps, weights))
    if any(all_gather_json(gap > size * _ROUNDING**2, group)):
        raise PolympError(
            f"{native.name} gave the data ranks different weights from the same gradients. If it "
            "draws random numbers, give it a generator with one seed on all ranks."
        )


def _shard(whole: Tensor, span: range, device: str, copies: bool) -> Tensor:
    """A range of a tensor's flat elements in float32, with zeros where it reaches past the end."""
    tensors = backend().tensors
    packed = whole if tensors.is_contiguous(whole) else tensors.clone(whole)
    if not copies and len(span) == numel(whole) and tensors.dtype(whole) == "float32":
        return tensors.view(packed, 0, [len(span)])
    shard = tensors.full([len(span)], 0, "float32", device)
    if (length := min(span.stop, numel(whole)) - span.start) > 0:
        tensors.copy_(tensors.view(shard, 0, [length]), tensors.view(packed, span.start, [length]))
    return shard
