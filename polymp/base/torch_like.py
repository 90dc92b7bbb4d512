"""Primitives for a framework whose API follows PyTorch's.

Each class takes the framework's top-level module, and calls its native function for every method,
the composed ones included. A backend overrides the methods where its framework differs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from polymp.interfaces.autograd import Autograd
from polymp.interfaces.kernels import Elementwise, Kernels, Pair, Reduction
from polymp.interfaces.tensors import Tensors
from polymp.interfaces.types import DTYPES, Array, Shape
from polymp.native.arrays import array_at


class TorchLikeTensors(Tensors):
    """`Tensors` through the functions and tensor methods that PyTorch has."""

    def __init__(self, framework: Any) -> None:
        self.framework = framework
        self.dtypes = {
            name: getattr(framework, name) for name in DTYPES if hasattr(framework, name)
        }
        self._dtype_names = {dtype: name for name, dtype in self.dtypes.items()}

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, self.framework.Tensor)

    def dtype(self, tensor: Any) -> str:
        return self._dtype_names.get(tensor.dtype) or str(tensor.dtype)

    def device(self, tensor: Any) -> str:
        return "cpu" if tensor.device.type == "cpu" else str(tensor.device)

    def from_numpy(self, array: Array, device: str) -> Any:
        return self.framework.tensor(array, dtype=self.dtypes[array.dtype.name], device=device)

    def to_numpy(self, tensor: Any) -> Any:
        return tensor.detach().cpu().numpy().copy()

    def host_view(self, tensor: Any) -> Array | None:
        if self.device(tensor) != "cpu":
            return None
        dtype = np.dtype(self.dtype(tensor).replace("bfloat16", "uint16"))
        if not (size := math.prod(tensor.shape) * dtype.itemsize):
            return np.empty(0, dtype)
        return array_at(tensor.data_ptr(), (size,), "|u1", tensor).view(dtype)

    def over_host(self, array: Array) -> Any:
        return self.framework.from_numpy(array)

    def full(self, shape: Shape, value: float, dtype: str, device: str) -> Any:
        return self.framework.full(tuple(shape), value, dtype=self.dtypes[dtype], device=device)

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor if self.dtype(tensor) == dtype else tensor.to(self.dtypes[dtype])

    def clone(self, tensor: Any) -> Any:
        return tensor.detach().clone().contiguous()

    def view(self, tensor: Any, start: int, shape: Shape) -> Any:
        return tensor.detach().view(-1)[start : start + math.prod(shape)].view(tuple(shape))

    def is_contiguous(self, tensor: Any) -> bool:
        return bool(tensor.is_contiguous())

    def same_memory(self, first: Any, second: Any) -> bool:
        return bool(first.data_ptr() == second.data_ptr())

    def viewer_like(self, view: Any) -> Callable[[Any], Any]:
        shape, strides = tuple(view.shape), tuple(view.stride())
        return lambda other: self.framework.as_strided(other, shape, strides)

    def copy_(self, target: Any, source: Any) -> None:
        target.data.copy_(source.detach())

    def zero_(self, target: Any) -> None:
        target.data.zero_()

    def add_(self, target: Any, source: Any) -> None:
        target.data.add_(self.cast(source, self.dtype(target)))

    def scale_(self, target: Any, factor: float) -> None:
        target.data.mul_(factor)

    def parameter(self, tensor: Any) -> Any:
        return self.framework.nn.Parameter(tensor)

    def set_storage_(self, target: Any, source: Any) -> None:
        target.data = source


class TorchLikeAutograd(Autograd):
    """`Autograd` through PyTorch's API, less `on_grad` and `recompute`, which vary too much.

    `function_base` is the framework's counterpart of `torch.autograd.Function`.
    """

    def __init__(self, framework: Any, function_base: type) -> None:
        self.framework = framework

        class CustomGradient(function_base):  # type: ignore[misc]
            @staticmethod
            def forward(context: Any, tensor: Any, rules: Any) -> Any:
                forward, context.rule = rules
                return self.distinct_from_input(forward(tensor), tensor)

            @staticmethod
            def backward(context: Any, gradient: Any) -> Any:
                return self.input_gradients(context.rule(gradient))

        class CustomFunction(function_base):  # type: ignore[misc]
            @staticmethod
            def forward(context: Any, *arguments: Any) -> Any:
                *inputs, (forward, context.rule) = arguments
                result, kept = forward(*inputs)
                context.save_for_backward(*kept)
                return result

            @staticmethod
            def backward(context: Any, gradient: Any) -> Any:
                return self.input_gradients(*context.rule(gradient, *context.saved_tensors))

        self._custom_gradient, self._custom_function = CustomGradient, CustomFunction

    def input_gradients(self, *gradients: Any) -> Any:
        """Return a custom function's gradients, with None for its last, non-tensor argument."""
        return *gradients, None

    def distinct_from_input(self, result: Any, given: Any) -> Any:
        """Return `result` as another object than the input, so autograd can tell them apart."""
        return self.detach(given) if result is given else result

    def no_grad(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self.framework.no_grad()
        return context

    def is_recording(self) -> bool:
        return bool(self.framework.is_grad_enabled())

    def requires_grad(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad)

    def set_requires_grad(self, tensor: Any, required: bool) -> None:
        tensor.requires_grad = required

    def detach(self, tensor: Any) -> Any:
        return tensor.detach()

    def grad(self, tensor: Any) -> Any:
        return tensor.grad

    def set_grad(self, parameter: Any, gradient: Any) -> None:
        parameter.grad = gradient

    def observe(self, tensor: Any, callback: Callable[[Any], None]) -> None:
        tensor.register_hook(callback)

    def backward(self, outputs: Sequence[Any], gradients: Sequence[Any]) -> None:
        self.framework.autograd.backward(list(outputs), list(gradients))

    def custom_gradient(
        self, tensor: Any, forward: Callable[[Any], Any], backward: Callable[[Any], Any]
    ) -> Any:
        return self._custom_gradient.apply(tensor, (forward, backward))

    def custom_function(
        self, forward: Callable[..., Any], backward: Callable[..., Any], *inputs: Any
    ) -> Any:
        return self._custom_function.apply(*inputs, (forward, backward))


class TorchLikeKernels(Kernels):
    """`Kernels` through the functions of `framework` and `framework.nn.functional`."""

    def __init__(self, framework: Any) -> None:
        self.framework, self.functional = framework, framework.nn.functional

    def autocast(self, device: str, dtype: str | None) -> AbstractContextManager[object]:
        native = dtype and getattr(self.framework, dtype)
        kind = device.partition(":")[0]
        context: AbstractContextManager[object] = self.framework.autocast(
            kind, dtype=native, enabled=dtype is not None, cache_enabled=False
        )
        return context

    def round_to(self, x: Any, dtype: str) -> Any:
        return x.to(getattr(self.framework, dtype)).to(self.framework.float32)

    def elementwise(self, name: Elementwise, x: Any) -> Any:
        return getattr(self.functional if name in ("relu", "silu") else self.framework, name)(x)

    def clamp(self, x: Any, low: float, high: float) -> Any:
        return self.framework.clip(x, low, high)

    def gelu(self, x: Any) -> Any:
        return self.functional.gelu(x)

    def reduce(self, name: Reduction, x: Any, dims: Sequence[int], keepdim: bool) -> Any:
        return getattr(self.framework, name)(x, list(dims), keepdim=keepdim)

    def argmax(self, x: Any, dim: int) -> Any:
        return self.framework.argmax(x, dim)

    def where(self, condition: Any, x: Any, y: Any) -> Any:
        return self.framework.where(condition, x, y)

    def arange(self, count: int, device: str) -> Any:
        return self.framework.arange(count, device=device)

    def reshape(self, x: Any, shape: Shape) -> Any:
        return x if tuple(x.shape) == tuple(shape) else self.framework.reshape(x, tuple(shape))

    def permute(self, x: Any, dims: Sequence[int]) -> Any:
        return x if list(dims) == sorted(dims) else self.framework.permute(x, tuple(dims))

    def expand(self, x: Any, shape: Shape) -> Any:
        return x.expand(tuple(shape))

    def narrow(self, x: Any, dim: int, start: int, length: int) -> Any:
        return self.framework.narrow(x, dim, start, length)

    def concat(self, tensors: Sequence[Any], dim: int) -> Any:
        return self.framework.concat(list(tensors), dim)

    def gather(self, x: Any, dim: int, index: Any) -> Any:
        return self.framework.gather(x, dim, index)

    def matmul(self, x: Any, y: Any) -> Any:
        return self.framework.matmul(x, y)

    def linear(self, x: Any, weight: Any, bias: Any) -> Any:
        return self.functional.linear(x, weight, bias)

    def embedding(self, ids: Any, weight: Any) -> Any:
        return self.functional.embedding(ids, weight)

    def conv2d(
        self,
        x: Any,
        weight: Any,
        bias: Any,
        stride: Pair,
        padding: Pair,
        dilation: Pair,
        groups: int,
    ) -> Any:
        return self.functional.conv2d(x, weight, bias, stride, padding, dilation, groups)

    def max_pool2d(self, x: Any, kernel: Pair, stride: Pair, padding: Pair) -> Any:
        return self.functional.max_pool2d(x, kernel, stride, padding)

    def avg_pool2d(self, x: Any, kernel: Pair, stride: Pair, padding: Pair) -> Any:
        return self.functional.avg_pool2d(x, kernel, stride, padding)

    def adaptive_avg_pool2d(self, x: Any, size: Pair) -> Any:
        return self.functional.adaptive_avg_pool2d(x, size)

    def softmax(self, x: Any, dim: int) -> Any:
        return self.functional.softmax(x, dim)

    def log_softmax(self, x: Any, dim: int) -> Any:
        return self.functional.log_softmax(x, dim)

    def cross_entropy(self, logits: Any, labels: Any) -> Any:
        return self.functional.cross_entropy(logits, labels, reduction="none")

    def layer_norm(self, x: Any, dims: int, eps: float) -> Any:
        return self.functional.layer_norm(x, tuple(x.shape[-dims:]), None, None, eps)

    def batch_norm(
        self,
        x: Any,
        running_mean: Any,
        running_var: Any,
        weight: Any,
        bias: Any,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Any:
        return self.functional.batch_norm(
            x, running_mean, running_var, weight, bias, training, momentum, eps
        )

    def dropout(self, x: Any, p: float) -> Any:
        return self.functional.dropout(x, p)
