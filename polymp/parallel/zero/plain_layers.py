"""The layers whose `forward` is known to do nothing with a weight but round it and multiply."""

from __future__ import annotations

from polymp import nn
from polymp.interfaces.types import Module
from polymp.numerics.policy import active_policy
from polymp.registry import backend


def is_plain_product(layer: Module) -> bool:
    return type(layer) in (*_linears(), *_tables()) and "forward" not in vars(layer)


def operand_dtypes(layer: Module) -> tuple[str | None, str | None]:
    """The dtypes in which a running plain layer's weights can travel, and be given to it.

    None stands for the weight's own.
    """
    policy = active_policy()
    if not (policy and policy.is_half) or policy.fp8:
        return None, None
    takes_half = not policy.emulated and type(layer) in _linears()
    return policy.dtype, policy.dtype if takes_half else None


def _linears() -> tuple[type, ...]:
    portable = nn.Linear, nn.TransposedLinear, nn.ColumnParallelLinear, nn.RowParallelLinear
    return *portable, backend().modules.linear


def _tables() -> tuple[type, ...]:
    """These add up terms of their weight's gradient, which must happen in float32."""
    return nn.Embedding, nn.VocabParallelEmbedding, nn.VocabParallelHead
