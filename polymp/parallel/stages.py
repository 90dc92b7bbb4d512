"""Which pipeline stage runs which layers, and so holds which tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from polymp.distributed.mesh import Mesh
from polymp.errors import SetupError
from polymp.interfaces.modules import ModelMethods
from polymp.interfaces.types import Module, Shape, Tensor
from polymp.native import walking
from polymp.native.arrays import numel
from polymp.native.splits import gathered
from polymp.numerics.policy import upcast
from polymp.parallel.transformers import TransformersPipelineSplit
from polymp.registry import backend
from polymp.support import listing


class Stages:
    """The layers of each pipeline stage, and the stages that hold each tensor.

    A model names its stages through `pipeline_stages(count)`, as a list of layers for each. Running
    all the layers in that order must be what its `forward` does. The first takes the
    model's arguments, and each other one the result before it, a tensor or a tuple of tensors.
    A `Sequential` needs no such method, and nor does a model that has a `cut`.
    """

    def __init__(
        self, model: Module, mesh: Mesh, whole_shapes: Mapping[int, Shape] | None = None
    ) -> None:
        """`whole_shapes` has those of any parameters that are sharded already, by their `id`."""
        self.count, self._mesh = mesh.pp_size, mesh
        is_whole = self.count == 1
        has_chains = is_whole or ModelMethods.of(model).pipeline_stages
        self.cut = None if has_chains else TransformersPipelineSplit.of(model, self.count)
        if self.cut:
            self.chains = self.cut.chains
        else:
            self.chains = [[model]] if is_whole else _chains(model, self.count)
        self._forward_stage = getattr(model, "_forward_stage", None)
        """How polymp's Llama runs a stage, since each of its blocks needs the model's arguments."""
        self.slots = walking.slots(model)
        self._holders: dict[int, list[int]] = {}
        for stage, chain in enumerate(self.chains):
            held = walking.distinct(slot for layer in chain for slot in walking.slots(layer))
            for slot in held:
                self._holders.setdefault(id(slot.tensor), []).append(stage)
        for slot in self.slots if self.cut else ():
            if not slot.is_parameter:  # such as a table of rotations, which every stage needs
                self._holders.setdefault(id(slot.tensor), list(range(self.count)))
        if left := [slot.name for slot in self.slots if id(slot.tensor) not in self._holders]:
            raise SetupError(f"pipeline_stages() puts {listing.abridged(left)} on no stage.")
        self._holders_by_name = {slot.name: self.holders(slot.tensor) for slot in self.slots}
        known = whole_shapes or {}
        self.shapes = {s.name: tuple(known.get(id(s.tensor), s.tensor.shape)) for s in self.slots}
        """Each tensor's shape on this tensor rank, before ZeRO shards it or a stage frees it."""
        names = {id(layer): name for name, layer in walking.walk(model)}
        self.own_layers = [names.get(id(layer), "") for layer in self.chains[mesh.pp_rank]]

    def holders(self, tensor: Tensor) -> list[int]:
        """The stages that use a tensor: several for a weight that is tied across them."""
        return self._holders[id(tensor)]

    def holders_of(self, slot: walking.Slot) -> list[int]:
        """Like `holders`, but right also for a buffer that its layer has since replaced."""
        return self._holders_by_name[slot.name]

    def is_own(self, tensor: Tensor) -> bool:
        return self._mesh.pp_rank in self.holders(tensor)

    def foreign_layers(self) -> list[Module]:
        """The layers with a weight that this rank's stage does not hold."""
        rank = self._mesh.pp_rank
        foreign = (s for s in self.slots if s.is_parameter and rank not in self.holders_of(s))
        return list({id(slot.owner): slot.owner for slot in foreign}.values())

    def run(self, stage: int, received: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run a stage on the result of the one before it. The other arguments are the model's."""
        chain = self.chains[stage]
        if self._forward_stage:
            return self._forward_stage(chain, received, *args, **kwargs)
        result = chain[0](received) if stage else chain[0](*args, **kwargs)
        for layer in chain[1:]:
            result = layer(result)
        return result

    def release_foreign_weights(self) -> None:
        for slot in walking.distinct(slot for slot in self.slots if slot.is_parameter):
            if not self.is_own(slot.tensor) and numel(slot.tensor):
                release(slot)

    def state_dict(self, local: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Assemble the whole model's state. `local` gives a tensor's value on its own stage."""
        values = ((s, self.from_holder(s, local(s.tensor))) for s in self.slots if s.persistent)
        return {slot.name: gathered(value, slot.split) for slot, value in values}

    def from_holder(self, slot: walking.Slot, value: Tensor) -> Tensor:
        """Give every stage the `value` of the first that holds the slot."""
        tensors, mesh, source = backend().tensors, self._mesh, self.holders_of(slot)[0]
        if source != mesh.pp_rank:
            value = tensors.full(self.shapes[slot.name], 0, tensors.dtype(slot.tensor), mesh.device)
        if slot.is_parameter:  # a frozen one may be kept in half precision
            value = upcast(value)
        return mesh.pp_group.broadcast(value, source) if self.count > 1 else value


def release(slot: walking.Slot) -> None:
    """Free a parameter's memory. Using it afterwards fails, where a stale copy would mislead."""
    tensors, parameter = backend().tensors, slot.tensor
    walking.mark_sharded(slot.owner)
    backend().autograd.set_grad(parameter, None)
    nothing = tensors.full([0], 0, tensors.dtype(parameter), tensors.device(parameter))
    tensors.set_storage_(parameter, nothing)


def _chains(model: Module, count: int) -> list[list[Module]]:
    if declared := ModelMethods.of(model).pipeline_stages:
        chains = [list(chain) for chain in declared(count)]
    elif type(model).__name__ == "Sequential":
        children = backend().modules.children(model).values()
        chains = _balanced([child for child in children if child is not None], count)
    else:
        raise SetupError(
            f"pp is {count}, but {type(model).__name__} does not say where to cut it. Give it a "
            "method pipeline_stages(count) that returns each stage's list of layers."
        )
    if len(chains) != count or not all(chains):
        sizes = [len(chain) for chain in chains]
        raise SetupError(f"pipeline_stages({count}) must fill {count} stages, but gave {sizes}.")
    for layer in itertools.chain(*chains):
        walking.check_module(layer)
    return chains


def _balanced(children: Sequence[Module], count: int) -> list[list[Module]]:
    """Cut layers into stages of about equal size, each beginning with one that has parameters."""
    sizes = np.array([sum(map(numel, child.parameters())) for child in children])
    starts = np.flatnonzero(sizes)
    if len(starts) < count:
        raise SetupError(f"pp is {count}, but only {len(starts)} of the layers have parameters.")
    before = (np.cumsum(sizes) - sizes)[starts]
    cuts = [0]
    for stage in range(1, count):
        nearest = int(np.abs(before - sizes.sum() * stage / count).argmin())
        cuts.append(min(max(nearest, cuts[-1] + 1), len(starts) - count + stage))
    bounds = [0, *starts[cuts[1:]], len(children)]
    return [list(children[start:stop]) for start, stop in itertools.pairwise(bounds)]
