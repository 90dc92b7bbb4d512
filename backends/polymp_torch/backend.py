"""The PyTorch backend, assembled from its primitives."""

from __future__ import annotations

import torch

from polymp.base.backend import BaseBackend
from polymp.interfaces.fp8 import Fp8Kernels
from polymp_torch import SPEC
from polymp_torch.autograd import TorchAutograd
from polymp_torch.fp8 import TorchEmulatedFp8, TorchNativeFp8
from polymp_torch.kernels import TorchKernels
from polymp_torch.modules import TorchModules
from polymp_torch.runtime import TorchRuntime
from polymp_torch.tensor_parallel import TorchTensorParallel
from polymp_torch.tensors import TorchTensors


class TorchBackend(BaseBackend):
    spec = SPEC
    native_optimizer = "polymp_torch.private_optimizers:TorchOptimizer"
    version = str(torch.__version__)
    tensors = TorchTensors(torch)
    autograd = TorchAutograd(torch, torch.autograd.Function)
    kernels = TorchKernels(torch)
    modules = TorchModules(torch.nn.Module, torch.nn.Linear)
    runtime = TorchRuntime()
    tensor_parallel = TorchTensorParallel()

    def fp8_kernels(self, device: str, emulated: bool) -> Fp8Kernels:
        return TorchEmulatedFp8() if emulated else TorchNativeFp8()

    def has_kernels(self, precision: str, device: str) -> bool:
        needed = {"bf16": (8, 0), "fp8": (8, 9)}.get(precision)
        return not needed or device == "cpu" or torch.cuda.get_device_capability(device) >= needed
