"""A backend on PyTorch that implements the abstract methods and nothing else.

A real backend keeps `SPEC` in a module of its own, which does not import the framework.
"""

import atexit
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from polymp.base.backend import BaseBackend
from polymp.base.capabilities import EAGER_ENGINE
from polymp.base.modules import TorchLikeModules
from polymp.distributed import environment
from polymp.interfaces.autograd import Autograd
from polymp.interfaces.backend import BackendSpec
from polymp.interfaces.capabilities import FEATURES, Capability
from polymp.interfaces.kernels import Kernels
from polymp.interfaces.runtime import Runtime, Transport
from polymp.interfaces.tensors import Tensors


def capabilities(device):
    composed = Capability("emulated", "Composed from the abstract methods.")
    return {**dict.fromkeys(FEATURES, composed), **EAGER_ENGINE}


SPEC = BackendSpec(
    name="minimal",
    framework="torch",
    implementation="polymp_minimal:MinimalBackend",
    capabilities=capabilities,
    install_hint="Install PyTorch.",
)


class MinimalTensors(Tensors):
    def is_tensor(self, value):
        return isinstance(value, torch.Tensor)

    def dtype(self, tensor):
        return str(tensor.dtype).removeprefix("torch.")

    def device(self, tensor):
        return str(tensor.device)

    def from_numpy(self, array, device):
        return torch.tensor(array, device=device)

    def to_numpy(self, tensor):
        return tensor.numpy(force=True).copy()

    def cast(self, tensor, dtype):
        return tensor.to(getattr(torch, dtype))

    def view(self, tensor, start, shape):
        return tensor.detach().view(-1).narrow(0, start, torch.Size(shape).numel()).view(shape)

    def is_contiguous(self, tensor):
        return tensor.is_contiguous()

    def copy_(self, target, source):
        target.data.copy_(source.detach())

    def parameter(self, tensor):
        return torch.nn.Parameter(tensor)

    def set_storage_(self, target, source):
        target.data = source


class CustomFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, forward, backward, *inputs):
        result, saved = forward(*inputs)
        context.rule = backward
        context.save_for_backward(*saved)
        return result

    @staticmethod
    def backward(context, gradient):
        return None, None, *context.rule(gradient, *context.saved_tensors)


class MinimalAutograd(Autograd):
    def no_grad(self):
        return torch.no_grad()

    def is_recording(self):
        return torch.is_grad_enabled()

    def requires_grad(self, tensor):
        return tensor.requires_grad

    def set_requires_grad(self, tensor, required):
        tensor.requires_grad = required

    def detach(self, tensor):
        return tensor.detach()

    def grad(self, tensor):
        return tensor.grad

    def set_grad(self, parameter, gradient):
        parameter.grad = gradient

    def on_grad(self, parameter, callback):
        parameter.register_post_accumulate_grad_hook(lambda _: callback())

    def observe(self, tensor, callback):
        tensor.register_hook(callback)

    def custom_function(self, forward, backward, *inputs):
        return CustomFunction.apply(forward, backward, *inputs)

    def backward(self, outputs, gradients):
        torch.autograd.backward(outputs, gradients)

    def recompute(self, function):
        return checkpoint(function, use_reentrant=False, preserve_rng_state=False)


class MinimalKernels(Kernels):
    def autocast(self, device, dtype):
        return torch.autocast(device, dtype and getattr(torch, dtype), enabled=dtype is not None)

    def elementwise(self, name, x):
        return getattr(functional if name == "silu" else torch, name)(x)

    def reduce(self, name, x, dims, keepdim):
        return getattr(torch, name)(x, list(dims), keepdim)

    def where(self, condition, x, y):
        return torch.where(condition, x, y)

    def reshape(self, x, shape):
        return x.reshape(tuple(shape))

    def permute(self, x, dims):
        return x.permute(tuple(dims))

    def concat(self, tensors, dim):
        return torch.cat(list(tensors), dim)

    def gather(self, x, dim, index):
        return x.gather(dim, index)

    def matmul(self, x, y):
        return x @ y

    def dropout(self, x, p):
        return functional.dropout(x, p)


class MinimalTransport(Transport):
    dtypes = ("float32", "float64", "int32", "int64")

    def __init__(self, group):
        super().__init__(MinimalBackend.kernels, group.rank(), group.size())
        self._group = group

    def send(self, tensor, target):
        dist.send(tensor, group=self._group, group_dst=target)

    def receive_(self, tensor, source):
        dist.recv(tensor, group=self._group, group_src=source)


class MinimalRuntime(Runtime):
    def cuda_devices(self):
        return 0

    def start(self, device, timeout):
        self._timeout = timedelta(seconds=timeout)
        if environment.world_size() == 1:
            return 0, 1
        dist.init_process_group("gloo", timeout=self._timeout)
        atexit.register(dist.destroy_process_group)
        return dist.get_rank(), dist.get_world_size()

    def connect(self, partition):
        own, _ = dist.new_subgroups_by_enumeration(list(map(list, partition)), self._timeout)
        return MinimalTransport(own)

    def seed(self, seed):
        torch.manual_seed(seed)

    def random_state(self):
        return torch.get_rng_state()

    def set_random_state(self, state):
        torch.set_rng_state(state)

    def encode_random_state(self, state):
        return state.tolist()

    def decode_random_state(self, encoded):
        return torch.tensor(encoded, dtype=torch.uint8)


class MinimalBackend(BaseBackend):
    spec, version = SPEC, str(torch.__version__)
    tensors, autograd, kernels = MinimalTensors(), MinimalAutograd(), MinimalKernels()
    modules = TorchLikeModules(torch.nn.Module, torch.nn.Linear)
    runtime = MinimalRuntime()

    def has_kernels(self, precision, device):
        return precision != "fp8"
