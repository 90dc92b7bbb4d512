import dataclasses

import pytest
import torch

from polymp.distributed.tensor_parallel import ShardedTensorParallel, redistribute
from polymp.errors import UnsupportedError
from polymp.parallel import all_reduce
from polymp.precision.fp8 import state
from polymp_broken import SPEC, has
from polymp_torch.autograd import TorchAutograd
from polymp_torch.backend import TorchBackend
from polymp_torch.fp8 import TorchEmulatedFp8
from polymp_torch.kernels import TorchKernels
from polymp_torch.runtime import TorchRuntime
from polymp_torch.tensors import TorchTensors


class Kernels(TorchKernels):
    def round_to(self, x, dtype):
        if has("a cast that does nothing"):
            return x
        if has("a truncating cast"):
            truncated = (x.detach().float().view(torch.int32) & -(2**16)).view(torch.float32)
            return super().round_to(x + (truncated - x.detach()), dtype)
        if has("a cast that spares the gradient"):
            return x + (super().round_to(x, dtype) - x).detach()
        return super().round_to(x, dtype)

    def gelu(self, x):
        return self.functional.gelu(x, approximate="tanh" if has("the tanh GELU") else "none")

    def fused_adamw_(self, update, *settings):
        step = 10**6 if has("Adam without bias correction") else update.step
        return super().fused_adamw_(dataclasses.replace(update, step=step), *settings)


class Tensors(TorchTensors):
    def scale_(self, target, factor):
        super().scale_(target, factor)
        if has("a scaler that never skips"):
            target.data.nan_to_num_(0, 0, 0)


class Autograd(TorchAutograd):
    def recompute(self, function):
        if has("a refusal of a feature that is declared to work"):
            raise UnsupportedError("Recomputation is out of order.", "recompute")
        if has("a refusal that names no feature"):
            raise UnsupportedError("Recomputation is out of order.")
        if has("a bare skip"):
            pytest.skip("Recomputation is out of order.")
        return function() if has("recompute that does nothing") else super().recompute(function)


class Runtime(TorchRuntime):
    def decode_random_state(self, encoded):
        lost = has("a random state that is not restored")
        return self.random_state() if lost else super().decode_random_state(encoded)

    def connect(self, partition):
        transport = super().connect(partition)
        if has("a broadcast from the wrong rank"):
            broadcast = transport.broadcast_
            transport.broadcast_ = lambda tensor, source: broadcast(tensor, 0)
        return transport


class TensorParallel(ShardedTensorParallel):
    def redistribute(self, x, group, source, target, gradient):
        if has("an input gradient that is not summed") and gradient == "partial":
            gradient = "whole"
        return super().redistribute(x, group, source, target, gradient)

    def row_linear(self, layer, x, target, product, downcast):
        if has("a row bias added once per rank"):
            return redistribute(product(x, layer.bias), layer.group, "partial", target)
        return super().row_linear(layer, x, target, product, downcast)


class Fp8(TorchEmulatedFp8):
    def amax(self, x):
        return super().amax(x.nan_to_num(0, 0, 0) if has("an amax that hides inf") else x)


class Buffer(all_reduce.FusedAllReduceBuffer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        if has("a sum for a mean"):
            self._reducer._divisor = 1


class State(state.ScalingState):
    def register(self, model):
        super().register(model)
        for flat in self.roles.values() if has("a record that is a copy") else ():
            for record in flat.records.values():
                vars(record)["scale"] = record.scale.clone()


class BrokenBackend(TorchBackend):
    spec = SPEC
    kernels, tensors, runtime = Kernels(torch), Tensors(torch), Runtime()
    autograd = Autograd(torch, torch.autograd.Function)
    all_reduce_buffer, scaling_state = Buffer, State
    tensor_parallel = TensorParallel()

    def fp8_kernels(self, device, emulated):
        return Fp8() if emulated else super().fp8_kernels(device, emulated)
