"""Finding the weights that a job trains, and the optimizer's settings for each."""

from __future__ import annotations

from dataclasses import dataclass

from polymp.errors import SetupError
from polymp.interfaces.tensor_parallel import Split
from polymp.interfaces.types import HALF_DTYPES, Module, Tensor
from polymp.native import selecting, walking
from polymp.native.arrays import numel
from polymp.optim.optimizers import Optimizer
from polymp.registry import backend
from polymp.support import listing


@dataclass(frozen=True, eq=False)
class MasterWeight:
    """A trainable parameter, which is float32 in every precision."""

    name: str
    tensor: Tensor
    decays: bool
    split: Split | None


def master_weights(model: Module, optimizer: Optimizer) -> list[MasterWeight]:
    """The model's trainable parameters. Half-precision ones become float32, in place."""
    tensors, requires_grad = backend().tensors, backend().autograd.requires_grad
    parameters = [slot for slot in walking.slots(model) if slot.is_parameter]
    exempt = _exempt_from_decay(parameters, optimizer)
    trainable = [slot for slot in walking.distinct(parameters) if requires_grad(slot.tensor)]
    if not trainable:
        raise SetupError("The model has no trainable parameters.")
    walking.check_whole(model, "Build the model again.")
    if empty := [slot.name for slot in trainable if not numel(slot.tensor)]:
        raise SetupError(f"{listing.abridged(empty)}: a trainable parameter needs an element.")
    for slot in trainable:
        if (dtype := tensors.dtype(slot.tensor)) not in (*HALF_DTYPES, "float32"):
            raise SetupError(f"{slot.name} is {dtype}, but master weights are float32. Cast it.")
    for slot in walking.distinct(parameters):
        is_half = tensors.dtype(slot.tensor) in HALF_DTYPES
        if is_half or not tensors.is_contiguous(slot.tensor):
            copy = tensors.clone(slot.tensor)
            tensors.set_storage_(slot.tensor, tensors.cast(copy, "float32") if is_half else copy)
    return [MasterWeight(s.name, s.tensor, id(s.tensor) not in exempt, s.split) for s in trainable]


def _exempt_from_decay(parameters: list[walking.Slot], optimizer: Optimizer) -> set[int]:
    choices = optimizer.no_decay
    exempt: set[int] = set()
    for choice in [choices] if isinstance(choices, (str, type)) else choices:
        if isinstance(choice, str):
            found = [slot for slot in parameters if selecting.matches(slot.name, choice)]
        else:
            found = [slot for slot in parameters if isinstance(slot.owner, choice)]
        if not found:
            known = listing.abridged([slot.name for slot in parameters])
            raise SetupError(f"no_decay: {choice!r} matches no parameter. The model has: {known}")
        exempt.update(id(slot.tensor) for slot in found)
    return exempt
