"""Rounding the functions that PyTorch's autocast would round, where autocast itself cannot."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from polymp.numerics.masks import downcast_keeping_masks
from polymp.numerics.policy import (
    Policy,
    active_policy,
    is_in_precision_context,
    multiplying,
    running_product,
)
from polymp.support.tree import tree_leaves, tree_map
from polymp_torch import private

_METHODS = "matmul mm bmm mv addmm addbmm addmv addr"
_FUNCTIONS = (
    "einsum conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc "
    "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"
)
_MAY_TAKE_MASKS = {
    torch.baddbmm,
    torch.Tensor.baddbmm,
    functional.scaled_dot_product_attention,
    functional.multi_head_attention_forward,
}
_PRODUCTS = {
    *(getattr(torch, name) for name in f"{_METHODS} {_FUNCTIONS}".split()),
    *(getattr(torch.Tensor, name) for name in f"{_METHODS} __matmul__ __rmatmul__".split()),
    *(torch.linalg.matmul, torch.linalg.multi_dot, torch.linalg.vecdot, functional.linear),
    *_MAY_TAKE_MASKS,
}


class _RoundingProducts(TorchFunctionMode):
    def __init__(self, policy: Policy | None = None) -> None:
        super().__init__()
        self._policy = policy
        """For code outside any precision context."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in _PRODUCTS or running_product():
            return function(*args, **kwargs)
        policy = active_policy() if is_in_precision_context() else self._policy
        if not (policy and policy.is_half) or _is_exempt(args, kwargs):
            return function(*args, **kwargs)
        cast = policy.downcast
        if function in _MAY_TAKE_MASKS:
            cast = functools.partial(downcast_keeping_masks, policy)
        args, kwargs = tree_map(cast, (args, kwargs))
        with multiplying(policy):
            return tree_map(cast, function(*args, **kwargs))


def intercepting(
    enabled: bool, policy: Policy | None = None
) -> contextlib.AbstractContextManager[object]:
    """Implement `Kernels.intercepting_products`. Every call of PyTorch pays for a mode."""
    is_own = [isinstance(each, _RoundingProducts) for each in private.function_modes()]
    if enabled and not any(is_own):
        return _RoundingProducts(policy)
    if not enabled and is_own[-1:] == [True]:
        return private.without_innermost_mode()
    return contextlib.nullcontext()


def intercept_in_backward(
    inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], policy: Policy
) -> None:
    """Autograd gives each node the modes that `backward()` was called under, and then resets them.

    So the mode is entered anew for each node, any of which may start a recomputation.
    """

    def enter_for_one_node(_: object) -> None:
        intercepting(True, policy).__enter__()

    seen, pending = {each.grad_fn for each in inputs}, [each.grad_fn for each in outputs]
    while pending:
        node = pending.pop()
        if node not in seen and node is not None and node.next_functions:
            seen.add(node)
            node.register_prehook(enter_for_one_node)
            pending += [each for each, _ in node.next_functions]


def _is_exempt(args: Any, kwargs: dict[str, Any]) -> bool:
    """As under autocast, float64 and a call with `out=` are left alone."""
    dtypes = (each.dtype for each in tree_leaves(args) if isinstance(each, torch.Tensor))
    return kwargs.get("out") is not None or torch.float64 in dtypes
