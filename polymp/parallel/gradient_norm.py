"""The global gradient norm, in which each element of the whole model counts once."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from polymp.distributed.mesh import current_mesh
from polymp.errors import check_number
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Module, Tensor
from polymp.native import walking
from polymp.native.arrays import to_numpy
from polymp.registry import backend

# One float32 sum over ten million squares is off by 1 to 2%.
_SUM_CHUNK = 2**17


def clip_grad_norm(model: Module, max_norm: float) -> float:
    """Scale the gradients so that their global norm is at most `max_norm`; return what it was.

    For hand-written loops, after the gradients are averaged and unscaled. Unlike a framework's own
    function, it is right for tensor-parallel layers, with which it is collective.
    """
    walking.check_module(model)
    check_number("max_norm", max_norm, bounds="(]")
    by_group: dict[Collectives | None, list[Tensor]] = {}
    for slot in walking.parameter_slots(model):
        held = by_group.setdefault(slot.split.group if slot.split else None, [])
        if (gradient := backend().autograd.grad(slot.tensor)) is not None:
            held.append(gradient)
    squares = 0.0
    for group, gradients in by_group.items():
        own = squared_norm(gradients)
        squares += to_numpy(group.all_reduce(own) if group else own).item()
    factor = clipping_factor(math.sqrt(squares), max_norm)
    if factor < 1 and math.isfinite(squares):
        for gradients in by_group.values():
            for gradient in gradients:
                backend().tensors.scale_(gradient, factor)
    return math.sqrt(squares)


def clipping_factor(norm: float, max_norm: float | None) -> float:
    return 1.0 if max_norm is None else min(max_norm / (norm + 1e-6), 1.0)


def squared_norm(gradients: Iterable[Tensor]) -> Tensor:
    """The sum of all squares, as a float64 tensor of shape `[1]`."""
    tensors, kernels, device = backend().tensors, backend().kernels, current_mesh().device
    on_host, elsewhere = 0.0, []
    with np.errstate(all="ignore"):
        for gradient in gradients:
            packed = gradient if tensors.is_contiguous(gradient) else tensors.clone(gradient)
            wide = tensors.cast(packed, "float32")
            if (values := tensors.host_view(wide)) is None:
                elsewhere.append(wide)
                continue
            for start in range(0, len(values), _SUM_CHUNK):
                part = values[start : start + _SUM_CHUNK]
                on_host += float(part.dot(part))
    total = tensors.full([1], on_host, "float64", device)
    return total + kernels.sum_of_squares(elsewhere) if elsewhere else total
