"""Paddle's tensors and autograd."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle.distributed.fleet.utils import recompute

from polymp.base.torch_like import TorchLikeAutograd, TorchLikeTensors
from polymp.interfaces.types import HALF_DTYPES, Array, Shape
from polymp_paddle import private


def place(device: str) -> str:
    """Return Paddle's name for a device."""
    return device.replace("cuda", "gpu")


def cast_values(tensor: paddle.Tensor, dtype: str) -> paddle.Tensor:
    """Cast a tensor's values correctly. `PaddleTensors.cast` does so for the gradient too."""
    if dtype == "float16" and tensor.dtype != paddle.float16 and tensor.place.is_cpu_place():
        # The CPU cast turns magnitudes near 1e-25 into values up to 1e-4. They round to zero.
        tensor = tensor.astype("float32")
        tensor = tensor * (tensor.abs() > 2.0**-25).astype("float32")
    return tensor.astype(dtype)


class PaddleTensors(TorchLikeTensors):
    def device(self, tensor: paddle.Tensor) -> str:
        return "cpu" if tensor.place.is_cpu_place() else f"cuda:{tensor.place.gpu_device_id()}"

    def from_numpy(self, array: Array, device: str) -> paddle.Tensor:
        return (
            private.from_numpy(array)
            if device == "cpu"
            else paddle.to_tensor(array, place=place(device))
        )

    def to_numpy(self, tensor: paddle.Tensor) -> Array:
        return tensor.contiguous().numpy()

    def over_host(self, array: Array) -> paddle.Tensor:
        return paddle.from_dlpack(array)

    def full(self, shape: Shape, value: float, dtype: str, device: str) -> paddle.Tensor:
        return paddle.full(list(shape), value, dtype, device=place(device))

    def cast(self, tensor: paddle.Tensor, dtype: str) -> paddle.Tensor:
        source = self.dtype(tensor)
        if source == dtype:
            return tensor
        if "float16" not in (source, dtype) or tensor.stop_gradient:
            return cast_values(tensor, dtype)
        return AUTOGRAD.custom_gradient(
            tensor, lambda x: cast_values(x, dtype), lambda grad: cast_values(grad, source)
        )

    def clone(self, tensor: paddle.Tensor) -> paddle.Tensor:
        return tensor.detach().contiguous().clone()

    def view(self, tensor: paddle.Tensor, start: int, shape: Shape) -> paddle.Tensor:
        return private.flat_slice(tensor, start, start + math.prod(shape)).reshape(list(shape))

    def copy_(self, target: paddle.Tensor, source: paddle.Tensor) -> None:
        paddle.assign(self.cast(source.detach(), self.dtype(target)), private.alias(target))

    def zero_(self, target: paddle.Tensor) -> None:
        private.alias(target).zero_()

    def add_(self, target: paddle.Tensor, source: paddle.Tensor) -> None:
        private.alias(target).add_(self.cast(source.detach(), self.dtype(target)))

    def scale_(self, target: paddle.Tensor, factor: float) -> None:
        dtype = self.dtype(target)
        if dtype in HALF_DTYPES:  # the CPU has no arithmetic for them
            self.copy_(target, target.astype("float32") * factor)
        else:
            private.alias(target).scale_(factor)

    def set_storage_(self, target: paddle.Tensor, source: paddle.Tensor) -> None:
        private.share_memory(target, source)


class _Anchor(paddle.autograd.PyLayer):
    """A dummy result that depends on all of its inputs, and gives them no gradient."""

    @staticmethod
    def forward(context: Any, *inputs: paddle.Tensor) -> paddle.Tensor:
        context.count = len(inputs)
        return private.empty_on_cpu([1])

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> tuple[None, ...]:
        return (None,) * context.count


class _Function(paddle.autograd.PyLayer):
    """A custom function whose inputs come as one list, which begins with an `_Anchor` of them.

    Under `paddle.grad`, a PyLayer must not return a gradient that was not asked for, and is not
    told which those are. Of a list, Paddle checks only the first, and the anchor is always needed.
    """

    @staticmethod
    def forward(context: Any, anchored: list[paddle.Tensor], rules: Any) -> paddle.Tensor:
        forward, context.rule = rules
        result, kept = forward(*anchored[1:])
        # Recomputation gives a saved tensor back without its strides, and so with other values.
        context.save_for_backward(*(x if x.is_contiguous() else x.contiguous() for x in kept))
        return result

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> list[paddle.Tensor | None]:
        return [None, *context.rule(gradient, *context.saved_tensor())]


class PaddleAutograd(TorchLikeAutograd):
    _saved_tensor_hooks: Any = None

    def input_gradients(self, *gradients: paddle.Tensor | None) -> Any:
        return gradients

    def custom_function(
        self, forward: Callable[..., Any], backward: Callable[..., Any], *inputs: paddle.Tensor
    ) -> paddle.Tensor:
        return _Function.apply([_Anchor.apply(*inputs), *inputs], (forward, backward))

    def distinct_from_input(self, result: paddle.Tensor, given: paddle.Tensor) -> paddle.Tensor:
        return private.alias(given) if result is given else result

    def set_grad(self, parameter: paddle.Tensor, gradient: paddle.Tensor | None) -> None:
        private.set_grad(parameter, gradient)

    def on_grad(self, parameter: paddle.Tensor, callback: Callable[[], None]) -> None:
        private.on_grad(parameter, callback)

    def recompute(self, function: Callable[[], Any]) -> Any:
        # Paddle warns unless one of the arguments needs a gradient.
        marker = paddle.to_tensor(0.0, stop_gradient=False)
        # Paddle allows one pair of saved-tensor hooks at a time, and its recompute needs its own.
        outer = self._saved_tensor_hooks
        if outer:
            outer.__exit__(None, None, None)
        try:
            options = {"use_reentrant": False, "preserve_rng_state": False}
            return recompute(lambda _: function(), marker, **options)
        finally:
            if outer:
                outer.__enter__()

    @contextlib.contextmanager
    def saving_with(self, pack: Callable[[Any], Any]) -> Iterator[None]:
        self._saved_tensor_hooks = paddle.autograd.saved_tensors_hooks(
            pack, lambda unpack: unpack()
        )
        try:
            with self._saved_tensor_hooks:
                yield
        finally:
            self._saved_tensor_hooks = None


AUTOGRAD = PaddleAutograd(paddle, paddle.autograd.PyLayer)
