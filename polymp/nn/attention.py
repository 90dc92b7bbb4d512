"""Multi-head attention as a layer."""

from __future__ import annotations

from polymp import ops
from polymp.errors import SetupError, check_integer, check_number
from polymp.interfaces.types import Tensor
from polymp.nn.dense import Linear
from polymp.nn.module import Module


class Attention(Module):
    """Multi-head attention with its query, key, value and output projections.

    Call it as `layer(x, context=None, mask=None)`, with `x` of shape `[batch, length, embed_dim]`.
    It attends from `x` to `context`, or to `x` itself, and returns a tensor in the shape of `x`.
    `mask` is as for `ops.attention`. The projections are `q_proj`, `k_proj`, `v_proj` and `o_proj`.

    Args:
        embed_dim: The number of input and output features, which the heads share equally.
        num_heads: The number of heads.
        causal: Keep each position from attending to later ones.
        dropout: The probability of zeroing an attention weight, in training mode.
        bias: Whether the projections have biases.

    Raises:
        SetupError: `num_heads` does not divide `embed_dim`, or a setting is out of range.

    Example:
        >>> layer = nn.Attention(16, num_heads=4)
        >>> tuple(layer(ops.ones([2, 5, 16]), context=ops.ones([2, 9, 16])).shape)
        (2, 5, 16)
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        causal: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        check_integer("num_heads", num_heads)
        check_number("dropout", dropout, 0, 1, bounds="[]")
        if embed_dim % num_heads:
            raise SetupError(f"num_heads is {num_heads}, which does not divide {embed_dim}.")
        self.head_dim, self.causal, self.dropout = embed_dim // num_heads, causal, dropout
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            Linear(embed_dim, embed_dim, bias) for _ in range(4)
        )

    def forward(
        self, x: Tensor, context: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Attend from `x` to `context`, or to `x` itself. `mask` is as for `ops.attention`."""
        context = x if context is None else context
        query, key, value = (
            ops.transpose(ops.reshape(part, (*part.shape[:2], -1, self.head_dim)), 1, 2)
            for part in (self.q_proj(x), self.k_proj(context), self.v_proj(context))
        )
        dropout = self.dropout if self.training else 0.0
        heads = ops.attention(query, key, value, mask, causal=self.causal, dropout=dropout)
        result: Tensor = self.o_proj(ops.flatten(ops.transpose(heads, 1, 2), 2))
        return result
