"""The Paddle backend, assembled from its primitives."""

from __future__ import annotations

import paddle

from polymp.base.backend import BaseBackend
from polymp_paddle import SPEC
from polymp_paddle.autograd import AUTOGRAD
from polymp_paddle.kernels import PaddleKernels
from polymp_paddle.modules import PaddleModules
from polymp_paddle.runtime import PaddleRuntime
from polymp_paddle.tensors import PaddleTensors


class PaddleBackend(BaseBackend):
    spec = SPEC
    native_optimizer = "polymp_paddle.private_optimizers:PaddleOptimizer"
    version = str(paddle.__version__)
    tensors = PaddleTensors(paddle)
    autograd = AUTOGRAD
    kernels = PaddleKernels(paddle)
    modules = PaddleModules()
    runtime = PaddleRuntime()
