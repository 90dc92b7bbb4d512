"""Finding the weights that a job trains."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from polymp.errors import SetupError
from polymp.interfaces.tensor_parallel import Split
from polymp.interfaces.types import HALF_DTYPES, Module, Shape, Tensor
from polymp.native import placeholders, walking
from polymp.registry import backend


@dataclass(frozen=True, eq=False)
class MasterWeight:
    """A trainable parameter, which is float32 in every precision."""

    name: str
    tensor: Tensor
    split: Split | None


def master_weights(
    model: Module, shapes: Mapping[str, Shape], trained: Collection[int] = ()
) -> list[MasterWeight]:
    """The model's trainable parameters. Half ones become float32 in place, unlike frozen ones.

    `shapes` has each parameter's shape from before any sharding. One without elements, as some
    models keep to mark their device, has nothing to train. `trained` has the `id` of each that
    has trained before, and stays a master weight although it may be frozen now.
    """
    tensors, requires_grad = backend().tensors, backend().autograd.requires_grad
    parameters = [slot for slot in walking.parameter_slots(model) if math.prod(shapes[slot.name])]
    trainable = [s for s in parameters if requires_grad(s.tensor) or id(s.tensor) in trained]
    if not trainable:
        raise SetupError("The model has no trainable parameters.")
    for slot in trainable:
        if (dtype := tensors.dtype(slot.tensor)) not in (*HALF_DTYPES, "float32"):
            advice = "Store its real and imaginary parts" if "complex" in dtype else "Cast it"
            raise SetupError(f"{slot.name} is {dtype}, but master weights are float32. {advice}.")
    for slot in parameters:
        if not tensors.is_contiguous(slot.tensor):
            tensors.set_storage_(slot.tensor, tensors.clone(slot.tensor))
    for slot in trainable:
        # A placeholder becomes float32 when it is filled.
        if tensors.dtype(slot.tensor) in HALF_DTYPES and placeholders.of(slot.tensor) is None:
            tensors.set_storage_(slot.tensor, tensors.cast(tensors.clone(slot.tensor), "float32"))
    return [MasterWeight(s.name, s.tensor, s.split) for s in trainable]
