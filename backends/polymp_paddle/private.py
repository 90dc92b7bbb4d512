"""The backend's calls to Paddle's private API. The conformance suite exercises each."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle
from paddle.base import core

from polymp.interfaces.kernels import OptimizerUpdate
from polymp.interfaces.types import Array


def flat_slice(tensor: paddle.Tensor, start: int, stop: int) -> paddle.Tensor:
    """Public slices are views only while a global flag says so."""
    flat = tensor.detach().reshape([-1])  # named, since `get_tensor` does not keep it alive
    return _around(flat.get_tensor()._slice(start, stop), flat)


def empty_on_cpu(shape: Sequence[int]) -> paddle.Tensor:
    """`paddle.empty` spends longer on its arguments than a small product takes."""
    return paddle._C_ops.empty(list(shape), paddle.float32, paddle.CPUPlace())


def from_numpy(array: Array) -> paddle.Tensor:
    """On the CPU. `to_tensor` leaks, as the constructor does."""
    tensor = empty_on_cpu([0])
    tensor.get_tensor().set(array, paddle.CPUPlace())
    return tensor


def alias(tensor: paddle.Tensor) -> paddle.Tensor:
    """The same memory under a new version counter, so that a pending backward accepts a write."""
    return _around(tensor.get_tensor(), tensor)


def _around(memory: Any, like: paddle.Tensor) -> paddle.Tensor:
    """Each call of the constructor `paddle.Tensor` leaks 100 bytes."""
    tensor = paddle._C_ops.empty([0], paddle.float32, like.place)
    tensor.get_tensor()._share_data_with(memory)
    return tensor


def share_memory(target: paddle.Tensor, source: paddle.Tensor) -> None:
    """`target.data = source` would copy."""
    target.get_tensor()._share_data_with(source.get_tensor())


def set_grad(parameter: paddle.Tensor, gradient: paddle.Tensor | None) -> None:
    """`parameter.grad = gradient` would copy, and `clear_gradient` frees the object it is given."""
    if gradient is None:
        parameter.clear_gradient(False)
    else:
        parameter._copy_gradient_from(alias(gradient))


def on_grad(parameter: paddle.Tensor, callback: Callable[[], None]) -> None:
    """The public `register_hook` fires before the gradient has accumulated."""
    parameter._register_backward_hook(callback)


def adamw_(update: OptimizerUpdate, betas: tuple[float, float], eps: float) -> None:
    """The kernel of `paddle.optimizer.AdamW`, which itself only takes whole parameters."""
    rate = paddle.full([1], update.lr, "float32")
    powers = [paddle.full([1], beta**update.step, "float32") for beta in betas]
    for weight, gradient, moments in update.each():
        paddle._C_ops.adamw_(
            weight, gradient, rate, *moments, None, *powers, None, None,
            *betas, eps, 1.0, update.weight_decay, True, False, 1000, False, True, False,
        )  # fmt: skip


@contextlib.contextmanager
def dense_gradient(embedding: paddle.nn.Embedding) -> Iterator[None]:
    """A sparse one does not go into a bucket, and only the constructor takes the setting."""
    was_sparse, embedding._sparse = embedding._sparse, False
    try:
        yield
    finally:
        embedding._sparse = was_sparse


def open_store(host: str, port: int, is_server: bool, timeout: float) -> Any:
    """`new_group` over one shared store often hangs at four ranks; a store each is reliable."""
    return core.TCPStore(host, port, is_server, 0, max(round(timeout), 1))


def open_prompt_store(host: str, port: int, timeout: float) -> Any:
    """A request is several small writes, which would wait 40 ms for an acknowledgement.

    Not for making gloo groups, whose ranks then at times fail to connect.
    """
    before = set(_connections(port))
    store = open_store(host, port, False, timeout)
    for descriptor in set(_connections(port)) - before:
        with socket.socket(fileno=os.dup(descriptor)) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return store


def _connections(port: int) -> Iterator[int]:
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    if connection.getpeername()[1:2] == (port,):
                        yield descriptor


def gloo_group(store: Any, rank: int, size: int, number: int) -> Any:
    return core.ProcessGroupGloo.create(store, rank, size, number)


def generator_state(fields: tuple[Any, ...]) -> Any:
    """The class has no constructor, and is meant to be unpickled."""
    state = core.GeneratorState.__new__(core.GeneratorState)
    state.__setstate__(fields)
    return state


REDUCE_OPS = {"sum": core.ReduceOp.SUM, "max": core.ReduceOp.MAX}
