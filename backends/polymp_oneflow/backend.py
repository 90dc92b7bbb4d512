"""The OneFlow backend, assembled from its primitives."""

# ruff: noqa: E402 - OneFlow reads its variables while it is imported
from __future__ import annotations

import os

from polymp_oneflow.blas import choosing_fast_blas
from polymp_oneflow.launchers import describe_run
from polymp_oneflow.scheduling import wake_without_preempting

# OneFlow reads this at import. At a lower level it logs, for one, a missing GPU as an error.
os.environ.setdefault("GLOG_minloglevel", "3")
# Otherwise a card rounds the operands of an fp32 product to TF32.
os.environ.setdefault("ONEFLOW_EP_CUDA_ENABLE_TF32_EXECUTION", "0")
describe_run()
wake_without_preempting()

with choosing_fast_blas():
    import oneflow as flow

from polymp.base.backend import BaseBackend
from polymp_oneflow import SPEC
from polymp_oneflow.autograd import OneFlowAutograd
from polymp_oneflow.kernels import OneFlowKernels
from polymp_oneflow.modules import OneFlowModules
from polymp_oneflow.randomness import Randomness
from polymp_oneflow.runtime import OneFlowRuntime, restore_interrupt_handler
from polymp_oneflow.tensor_parallel import OneFlowTensorParallel
from polymp_oneflow.tensors import OneFlowTensors

restore_interrupt_handler()


class OneFlowBackend(BaseBackend):
    spec = SPEC
    native_optimizer = "polymp_oneflow.private_optimizers:OneFlowOptimizer"
    version = str(flow.__version__)
    tensors = OneFlowTensors(flow)
    autograd = OneFlowAutograd(flow, flow.autograd.Function)
    _randomness = Randomness()
    kernels = OneFlowKernels(_randomness)
    modules = OneFlowModules(flow.nn.Module, flow.nn.Linear)
    runtime: OneFlowRuntime = OneFlowRuntime(_randomness)
    tensor_parallel = OneFlowTensorParallel()
