"""Running a framework's own optimizer in a step, and moving its state to and from the engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from polymp.engine.job import Job
from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.native.arrays import numel
from polymp.optim.adopted import AdoptedOptimizer
from polymp.optim.weight_groups import OptimizerState
from polymp.parallel.zero.stage import ParameterShard
from polymp.registry import backend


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
