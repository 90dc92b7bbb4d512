"""The PyTorch backend, put together."""

from __future__ import annotations

import torch

from polymp.base.backend import BaseBackend
from polymp.base.torch_like import TorchLikeModules
from polymp_torch import SPEC
from polymp_torch.kernels import TorchKernels
from polymp_torch.runtime import TorchRuntime
from polymp_torch.tensors import TorchAutograd, TorchTensors


class TorchBackend(BaseBackend):
    spec = SPEC
    version = str(torch.__version__)
    tensors = TorchTensors(torch)
    autograd = TorchAutograd(torch, torch.autograd.Function)
    kernels = TorchKernels(torch)
    modules = TorchLikeModules(torch.nn.Module, torch.nn.Linear)
    runtime = TorchRuntime()

    def has_half_kernels(self, device: str) -> bool:
        return True
