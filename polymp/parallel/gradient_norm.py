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

# Squares are summed in chunks, because one float32 sum of ten million is off by 1 to 2%.
_SUM_CHUNK = 2**17
NORM_EPSILON = 1e-6


def clip_grad_norm(model: Module, max_norm: float) -> float:
    """Scale a model's gradients in place so that their global L2 norm is at most `max_norm`.

    Call it in a hand-written loop, after the gradients are averaged and unscaled. Unlike a
    framework's own function, it counts every rank's shard of a tensor-parallel layer. For a model
    with such layers, every tensor rank must call it.

    Args:
        model: The model itself, not its parameters.
        max_norm: The largest norm to allow. `math.inf` only measures the norm.

    Returns:
        The norm before clipping. If that is not finite, the gradients are left as they are.

    Raises:
        SetupError: `model` is not a module of the backend, or `max_norm` is not positive.

    Example:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> ops.sum(model(polymp.tensor([[3.0, 4.0]]))).backward()
        >>> polymp.clip_grad_norm(model, max_norm=1.0)
        5.0
        >>> print(polymp.to_numpy(model.weight.grad).round(3))
        [[0.6 0.8]]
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
    """Return PyTorch's factor for clipping gradients of this norm, or 1 without a `max_norm`."""
    return 1.0 if max_norm is None else min(max_norm / (norm + NORM_EPSILON), 1.0)


def squared_norm(gradients: Iterable[Tensor]) -> Tensor:
    """Return the sum of the squares of all elements, as a float64 tensor of shape `[1]`."""
    tensors, kernels, device = backend().tensors, backend().kernels, current_mesh().device
    host_sum, without_host_view = 0.0, []
    with np.errstate(all="ignore"):
        for gradient in gradients:
            packed = gradient if tensors.is_contiguous(gradient) else tensors.clone(gradient)
            wide = tensors.cast(packed, "float32")
            if (values := tensors.host_view(wide)) is None:
                without_host_view.append(wide)
                continue
            for start in range(0, len(values), _SUM_CHUNK):
                part = values[start : start + _SUM_CHUNK]
                host_sum += float(part.dot(part))
    total = tensors.full([1], host_sum, "float64", device)
    return total + kernels.sum_of_squares(without_host_view) if without_host_view else total
