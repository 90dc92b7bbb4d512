"""Rounding a tensor that may be an additive mask, whose `finfo.min` must not become -inf.

Only that very value counts as masked. Any other that is out of range overflows, as it should.
"""

from __future__ import annotations

import math
from typing import Any

from polymp.interfaces.types import Tensor
from polymp.native.arrays import is_floating, numel
from polymp.numerics.policy import Policy, upcast
from polymp.registry import backend

# Not the lowest value, -65504, since that overflows as soon as a score of -16 is added.
FP16_MASK = -49152.0

_LOWEST = {
    "float32": -(2 - 2.0**-23) * 2.0**127,
    "bfloat16": -(2 - 2.0**-7) * 2.0**127,
    "float16": FP16_MASK,
}


def downcast_keeping_masks(policy: Policy, value: Any) -> Any:
    """Like `policy.downcast`, but a mask stays finite. That takes a few more passes."""
    if not policy.emulated:
        return policy.downcast(fit_masks(policy.dtype, value))
    if not _may_hold_masks(value):
        return policy.downcast(value)
    # The rounded tensor is float32, which has room for the mask as it is.
    is_masked, masks = _masks(upcast(value), "float32")
    masks = backend().tensors.cast(masks, "float32")
    return backend().kernels.where(is_masked, masks, policy.downcast(value))


def fit_masks(dtype: str, value: Any) -> Any:
    """Raise a tensor's masked elements into the range of `dtype`, and leave the others alone."""
    if not _may_hold_masks(value) or backend().tensors.dtype(value) == dtype:
        return value
    wide = upcast(value)
    return backend().kernels.where(*_masks(wide, dtype), wide)


def _may_hold_masks(value: Any) -> bool:
    tensors = backend().tensors
    is_wide = is_floating(value) and tensors.dtype(value) != "float16"
    return is_wide and tensors.is_dense(value) and numel(value) > 0


def _masks(x: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    """Where `x` is masked, and values for those places that `dtype` can hold."""
    x = backend().autograd.detach(x)
    is_masked = (x == _LOWEST["float32"]) | (x == _LOWEST["bfloat16"])
    if backend().tensors.dtype(x) == "float64":
        is_masked = is_masked | ((x < _LOWEST["float32"]) & (x > -math.inf))
    return is_masked, backend().kernels.clamp(x, _LOWEST[dtype], 0.0)
