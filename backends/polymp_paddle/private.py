"""The backend's calls to Paddle's private API. The conformance suite exercises each."""

from __future__ import annotations

import contextlib
import math
import os
import socket
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle
from paddle.base import core

from polymp.interfaces.kernels import OptimizerUpdate
from polymp.interfaces.types import Array
from polymp.native.walking import real_parameter_table

STATE_READER = "_state_dict_impl"  # `state_dict` itself is called only on the outermost layer


def flat_slice(tensor: paddle.Tensor, start: int, stop: int) -> paddle.Tensor:
    """View part of a tensor's memory. Public slices are views only under a global flag."""
    flat = alias(tensor)  # named, since `get_tensor` does not keep it alive
    flat.get_tensor()._set_dims([math.prod(tensor.shape)])  # `reshape` would copy a scalar
    return _tensor_over(flat.get_tensor()._slice(start, stop), flat)


def empty_on_cpu(shape: Sequence[int]) -> paddle.Tensor:
    """Allocate float32. `paddle.empty` spends longer on arguments than a small product takes."""
    return paddle._C_ops.empty(list(shape), paddle.float32, paddle.CPUPlace())


def from_numpy(array: Array) -> paddle.Tensor:
    """Copy an array into a CPU tensor. `paddle.to_tensor` leaks memory at each call."""
    tensor = empty_on_cpu([0])
    tensor.get_tensor().set(array, paddle.CPUPlace())
    return tensor


def is_allocated(tensor: paddle.Tensor) -> bool:
    """Tell whether a tensor has memory. A recurrent layer's dropout state has none on a CPU."""
    return bool(tensor._is_initialized()) or 0 in tensor.shape


def alias(tensor: paddle.Tensor) -> paddle.Tensor:
    """View a tensor under a new version counter, so that a pending backward accepts a write."""
    return _tensor_over(tensor.get_tensor(), tensor)


def _tensor_over(memory: Any, like: paddle.Tensor) -> paddle.Tensor:
    """Make a tensor over `memory`. The constructor `paddle.Tensor` leaks 100 bytes a call."""
    tensor = paddle._C_ops.empty([0], paddle.float32, like.place)
    tensor.get_tensor()._share_data_with(memory)
    return tensor


def share_memory(target: paddle.Tensor, source: paddle.Tensor) -> None:
    """Make `target` use the memory of `source`. `target.data = source` would copy."""
    target.get_tensor()._share_data_with(source.get_tensor())


def set_grad(parameter: paddle.Tensor, gradient: paddle.Tensor | None) -> None:
    """Make a parameter's gradient use the memory of `gradient`, or clear it.

    `parameter.grad = gradient` would copy. It gets an alias, since `clear_gradient` frees that.
    """
    if gradient is None:
        parameter.clear_gradient(False)
    else:
        parameter._copy_gradient_from(alias(gradient))


def on_grad(parameter: paddle.Tensor, callback: Callable[[], None]) -> None:
    """Hook a parameter. The public `register_hook` fires before the gradient has accumulated."""
    parameter._register_backward_hook(callback)


def adamw_(update: OptimizerUpdate, betas: tuple[float, float], eps: float) -> None:
    """Run the kernel of `paddle.optimizer.AdamW`, which itself only takes whole parameters."""
    rate = paddle.full([1], update.lr, "float32")
    powers = [paddle.full([1], beta**update.step, "float32") for beta in betas]
    for weight, gradient, moments in update.each():
        paddle._C_ops.adamw_(
            weight, gradient, rate, *moments, None, *powers, None, None,
            *betas, eps, 1.0, update.weight_decay, True, False, 1000, False, True, False,
        )  # fmt: skip


DENSE_GRADIENT = {"_sparse": False}
"""For an embedding. A sparse gradient fits no bucket, and only the constructor has the setting."""


def is_fused_rnn(layer: Any) -> bool:
    """Tell whether this is an LSTM, a GRU or their like that keeps a list of its own weights."""
    return "_all_weights" in vars(layer)


def run_fused_rnn(layer: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Fill that list from the layer's attributes, which give the gathered or rounded weights."""
    listed, table = layer._all_weights, real_parameter_table(layer)
    keys = {id(parameter): key for key, parameter in table.items()}
    weights = [getattr(layer, keys[id(each)]) if id(each) in keys else each for each in listed]
    vars(layer)["_all_weights"] = weights
    try:
        return forward(*args, **kwargs)
    finally:
        vars(layer)["_all_weights"] = listed


def open_store(host: str, port: int, is_server: bool, timeout: float) -> Any:
    """Open one group's own store. `new_group` shares a store, and often hangs at four ranks."""
    return core.TCPStore(host, port, is_server, 0, max(round(timeout), 1))


def open_low_latency_store(host: str, port: int, timeout: float) -> Any:
    """Connect to a store with TCP_NODELAY, without which each request waits 40 ms.

    Do not make gloo groups over this connection: their ranks then at times fail to connect.
    """
    before = set(_sockets_connected_to(port))
    store = open_store(host, port, False, timeout)
    for descriptor in set(_sockets_connected_to(port)) - before:
        with socket.socket(fileno=os.dup(descriptor)) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return store


def _sockets_connected_to(port: int) -> Iterator[int]:
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    if connection.getpeername()[1:2] == (port,):
                        yield descriptor


def gloo_group(store: Any, rank: int, size: int, number: int) -> Any:
    return core.ProcessGroupGloo.create(store, rank, size, number)


def generator_state(fields: tuple[Any, ...]) -> Any:
    """Rebuild a generator's state as unpickling would, since its class has no constructor."""
    state = core.GeneratorState.__new__(core.GeneratorState)
    state.__setstate__(fields)
    return state


REDUCE_OPS = {"sum": core.ReduceOp.SUM, "max": core.ReduceOp.MAX}
