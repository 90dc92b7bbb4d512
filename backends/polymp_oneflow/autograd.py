"""OneFlow's autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import oneflow as flow

from polymp.base.autograd import TorchLikeAutograd
from polymp_oneflow import private
from polymp_oneflow.tensors import detached


class OneFlowAutograd(TorchLikeAutograd):
    def detach(self, tensor: flow.Tensor) -> flow.Tensor:
        return detached(tensor)

    def on_grad(self, parameter: flow.Tensor, callback: Callable[[], None]) -> None:
        private.on_grad(parameter, callback)

    def custom_gradient(
        self, tensor: flow.Tensor, forward: Callable[[Any], Any], backward: Callable[[Any], Any]
    ) -> flow.Tensor:
        return private.apply_function(
            lambda _, x: self.distinct_from_input(forward(x), x),
            lambda _, grad: backward(grad),
            tensor,
        )

    def custom_function(
        self, forward: Callable[..., Any], backward: Callable[..., Any], *inputs: flow.Tensor
    ) -> flow.Tensor:
        def run(context: Any, *tensors: flow.Tensor) -> flow.Tensor:
            result, kept = forward(*tensors)
            context.save_for_backward(*kept)
            return result

        return private.apply_function(
            run, lambda context, grad: tuple(backward(grad, *context.saved_tensors)), *inputs
        )

    def recompute(self, function: Callable[[], Any]) -> Any:
        return flow.utils.checkpoint.checkpoint(function)
