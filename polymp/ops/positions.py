"""Rotary position embeddings."""

from __future__ import annotations

from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.numerics.policy import upcast
from polymp.ops._checks import shape_of
from polymp.registry import backend


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply rotary position embeddings (RoPE) to queries or keys, in at least float32.

    Features `i` and `half + i` form a pair, as in Hugging Face's Llama. Each pair is rotated by the
    angle that the tables give for its position.

    Args:
        x: A tensor of shape `[..., length, 2 * half]`.
        cos: The cosines of the angles, of shape `[length, half]`. Leading dimensions broadcast to
            those of `x`, so rows whose positions differ take `[batch, 1, length, half]`.
        sin: The sines of the angles, of the same shape.

    Raises:
        SetupError: The shapes do not match.

    Example:
        >>> x = polymp.tensor([[1.0, 2.0], [1.0, 2.0]])
        >>> cos, sin = polymp.tensor([[1.0], [0.0]]), polymp.tensor([[0.0], [1.0]])  # 0 and 90°
        >>> polymp.to_numpy(ops.rotary(x, cos, sin)).tolist()
        [[1.0, 2.0], [-2.0, 1.0]]
    """
    shape, table = shape_of(x), shape_of(cos)
    leading = zip(table[-3::-1], shape[-3::-1], strict=False)
    fits = 2 <= len(table) <= len(shape) and all(ours in (1, size) for ours, size in leading)
    if not fits or shape_of(sin) != table or shape[-2:] != (table[-2], 2 * table[-1]):
        raise SetupError(
            "rotary needs x [..., length, 2 * half] and tables [..., length, half], but got "
            f"{shape_of(x)}, {table} and {shape_of(sin)}."
        )
    x, cos, sin = upcast(x), upcast(cos), upcast(sin)
    autograd, rotate = backend().autograd, backend().kernels.rotate
    if backend().runtime.is_tracing() or not autograd.is_recording():
        return rotate(x, cos, sin)
    if autograd.requires_grad(cos) or autograd.requires_grad(sin):
        return rotate(x, cos, sin)
    # The gradient is the inverse rotation, which is cheaper than differentiating the slices.
    return autograd.custom_gradient(
        x, lambda values: rotate(values, cos, sin), lambda gradient: rotate(gradient, cos, -sin)
    )
