"""The PyTorch functions that export would refuse or record badly, and what runs in their place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from polymp_torch.capture import shape_expression_limits
from polymp_torch.capture.lines import noting_the_line

_RECURRENT = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}


@torch.library.custom_op("polymp::recurrent", mutates_args=())
def _recurrent(
    kind: str,
    x: torch.Tensor,
    states: list[torch.Tensor],
    weights: list[torch.Tensor],
    dropout: float,
    bidirectional: bool,
    batch_first: bool,
) -> list[torch.Tensor]:
    raise NotImplementedError("This operator exists only in exported graphs.")


@_recurrent.register_fake
def _recurrent_shapes(
    kind: str, x: Any, states: Any, weights: Any, dropout: float, bidirectional: bool, _: bool
) -> list[torch.Tensor]:
    width = states[0].shape[-1] * (2 if bidirectional else 1)
    return [x.new_empty((*x.shape[:2], width)), *(state.new_empty(state.shape) for state in states)]


class Substitutes(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._uniform: list[torch.Tensor] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _RECURRENT and len(args) == 9 and not torch.is_tensor(args[2]):
            # Export would loop over the positions to find the shapes, which fixes the length.
            x, state, weights, _, _, dropout, training, bidirectional, batch_first = args
            states = [state] if torch.is_tensor(state) else list(state)
            settings = float(dropout) * training, bidirectional, batch_first
            return tuple(_recurrent(_RECURRENT[function], x, states, list(weights), *settings))
        if function is functional.dropout and not kwargs.get("inplace"):
            # When off it returns its input, whose other readers would seem to read its result.
            args = (torch.ops.aten.alias(args[0]), *args[1:])
        if function in (torch.Tensor.lt, torch.Tensor.__lt__) and self._is_impossible(*args):
            return False
        with noting_the_line():
            result = function(*args, **kwargs)
        shape_expression_limits.check_result(result)
        if function is torch.rand and result.ndim == 0:
            self._uniform.append(result)
        return result

    def _is_impossible(self, draw: Any, bound: Any = None) -> bool:
        """Layer drop asks `torch.rand([]) < rate` even when the rate is 0."""
        is_draw = any(draw is each for each in self._uniform)
        return is_draw and isinstance(bound, (int, float)) and bound <= 0
