"""Paddle's tensors."""

from __future__ import annotations

import math

import paddle
from paddle.regularizer import L1Decay, L2Decay

from polymp.base.tensors import TorchLikeTensors
from polymp.interfaces.types import FLOAT_DTYPES, HALF_DTYPES, Array, Shape
from polymp.interfaces.weights import ParameterSettings
from polymp_paddle import private
from polymp_paddle.autograd import AUTOGRAD
from polymp_paddle.files import UNNAMED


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

    def maker(self, tensor: paddle.Tensor) -> str:
        if not isinstance(tensor, paddle.nn.Parameter):
            return "unknown"
        return "polymp" if tensor.name.startswith(UNNAMED) else "framework"

    def keep_settings(self, parameter: paddle.Tensor, settings: ParameterSettings) -> bool:
        parameter.optimize_attr = {"learning_rate": settings.lr_factor}
        parameter.need_clip = settings.is_clipped
        if settings.penalty:
            l1, l2 = settings.penalty
            parameter.regularizer = L1Decay(l1) if l1 else L2Decay(l2)
        return True

    def is_dense(self, tensor: paddle.Tensor) -> bool:
        return not tensor.is_sparse()

    def is_allocated(self, tensor: paddle.Tensor) -> bool:
        return private.is_allocated(tensor)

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
        if dtype not in FLOAT_DTYPES:  # Paddle would pass the gradient through
            return cast_values(tensor if tensor.stop_gradient else tensor.detach(), dtype)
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
