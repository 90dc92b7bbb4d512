"""Noticing that the replicas of a model no longer have the same values."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from polymp.distributed.mesh import Mesh
from polymp.distributed.messages import all_gather_json
from polymp.errors import SetupError
from polymp.interfaces.types import Array, Module, Tensor
from polymp.native import walking
from polymp.native.arrays import is_floating, numel, to_numpy
from polymp.registry import backend
from polymp.support.listing import abridged

_ELEMENTS = 4


def sample(parameters: Iterable[Tensor]) -> Array:
    """Read a few elements from the middle of each parameter, all in one transfer.

    That finds weights that were loaded, drawn or scaled on only some ranks. Reading every element
    would take as long as the optimizer's update.
    """
    tensors = backend().tensors
    views = [
        tensors.cast(tensors.view(each, _span(each).start, [len(_span(each))]), "float32")
        for each in filter(_can_sample, parameters)
    ]
    return to_numpy(backend().kernels.concat(views, 0)) if views else np.zeros(0, np.float32)


def check_same_values(model: Module, mesh: Mesh) -> None:
    """Raise on every rank if any data ranks' samples differ by more than their CPUs may round."""
    slots = [slot for slot in walking.parameter_slots(model) if _can_sample(slot.tensor)]
    names = np.repeat([slot.name for slot in slots], [len(_span(slot.tensor)) for slot in slots])
    own = sample(slot.tensor for slot in slots).tolist()
    first = all_gather_json(own, mesh.dp_group)[0]
    differing = names[~np.isclose(own, first, rtol=1e-4, atol=1e-7, equal_nan=True)].tolist()
    for rank, found in enumerate(all_gather_json([*dict.fromkeys(differing)], mesh.world_group)):
        if found:
            raise SetupError(
                f"Rank {rank} has other values for {abridged(found)} than the first data rank. "
                "Change weights in the same way on every rank, or use trainer.load."
            )


def _can_sample(parameter: Tensor) -> bool:
    tensors = backend().tensors
    return is_floating(parameter) and numel(parameter) > 0 and tensors.is_contiguous(parameter)


def _span(parameter: Tensor) -> range:
    size = numel(parameter)
    start = max(size - _ELEMENTS, 0) // 2
    return range(start, min(start + _ELEMENTS, size))
