"""Rotary position embeddings."""

from __future__ import annotations

from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.numerics.policy import upcast
from polymp.ops._checks import shape_of
from polymp.registry import backend


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair `x[..., i]`, `x[..., half + i]` by its position's angle, in float32.

    `x` is `[..., length, 2 * half]`, and the tables are `[length, half]`.
    """
    table = shape_of(cos)
    if len(table) != 2 or shape_of(sin) != table or shape_of(x)[-2:] != (table[0], 2 * table[1]):
        raise SetupError(
            "rotary needs x [..., length, 2 * half] and tables [length, half], but got "
            f"{shape_of(x)}, {table} and {shape_of(sin)}."
        )
    x, cos, sin = upcast(x), upcast(cos), upcast(sin)
    autograd, rotate = backend().autograd, backend().kernels.rotate
    if backend().runtime.is_tracing() or autograd.requires_grad(cos) or autograd.requires_grad(sin):
        return rotate(x, cos, sin)
    # Turning back is cheaper than the gradients of the slices.
    return autograd.custom_gradient(
        x, lambda values: rotate(values, cos, sin), lambda gradient: rotate(gradient, cos, -sin)
    )
