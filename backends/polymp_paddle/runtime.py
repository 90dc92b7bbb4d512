"""Paddle's processes, over paddle.distributed."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Literal

import paddle
import paddle.distributed as dist

from polymp.base import environment
from polymp.interfaces.runtime import Runtime, Transport, Wait
from polymp_paddle import private
from polymp_paddle.tensors import place


class PaddleTransport(Transport):
    """Over a native process group, whose calls are asynchronous only on CUDA."""

    # Over gloo, half formats are summed wrongly and an int16 kills the process.
    dtypes = ("float32", "float64", "int64", "int32")

    def __init__(self, group: Any, size: int, start: Callable[[Callable[..., Any]], Wait]) -> None:
        self._group, self._size, self._start = group, size, start

    def all_reduce_(self, tensor: paddle.Tensor, op: Literal["sum", "max"]) -> Wait:
        return self._start(
            functools.partial(self._group.all_reduce, tensor, private.REDUCE_OPS[op])
        )

    def all_gather(self, tensor: paddle.Tensor) -> paddle.Tensor:
        joined = paddle.empty([self._size * tensor.shape[0]], tensor.dtype)
        self._start(functools.partial(self._group.all_gather_into_tensor, joined, tensor))()
        return joined

    def broadcast_(self, tensor: paddle.Tensor, source: int) -> None:
        self._start(functools.partial(self._group.broadcast, tensor, source))()

    def send(self, tensor: paddle.Tensor, target: int) -> None:
        self._start(functools.partial(self._group.send, tensor, target))()

    def receive_(self, tensor: paddle.Tensor, source: int) -> None:
        self._start(functools.partial(self._group.recv, tensor, source))()


class _GlooThread:
    """Paddle's gloo calls block but release the GIL, so a thread lets them overlap other work."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._calls: queue.SimpleQueue[tuple[Callable[..., Any], Future[None]]] = (
            queue.SimpleQueue()
        )
        # A daemon, unlike an executor's thread, cannot keep a failed rank from exiting.
        threading.Thread(target=self._serve, name="polymp-gloo", daemon=True).start()

    def __call__(self, call: Callable[..., Any]) -> Wait:
        done: Future[None] = Future()
        self._calls.put((call, done))

        def wait() -> None:
            try:
                done.result(self._timeout)
            except Exception as error:  # gloo's errors arrive under several types
                raise RuntimeError(str(error) or f"No answer in {self._timeout:g} s.") from error

        return wait

    def _serve(self) -> None:
        while True:
            self._run(*self._calls.get())

    @staticmethod
    def _run(call: Callable[..., Any], done: Future[None]) -> None:
        try:
            call(True)
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(None)


class PaddleRuntime(Runtime):
    def __init__(self) -> None:
        self._stores: list[Any] = []
        self._group_numbers = itertools.count(1000)  # clear of those that new_group hands out

    def cuda_devices(self) -> int:
        return paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0

    def start(self, device: str, timeout: float) -> tuple[int, int]:
        self._device, self._timeout = device, timeout
        paddle.set_device(place(device))
        if environment.world_size() > 1:
            environment.required("PADDLE_TRAINERS_NUM")
        if dist.get_world_size() > 1 and not dist.is_initialized():
            os.environ.setdefault("PADDLE_DISTRI_BACKEND", "gloo" if device == "cpu" else "nccl")
            os.environ.setdefault("FLAGS_selected_gpus", device.partition(":")[2] or "0")
            with (
                contextlib.redirect_stdout(io.StringIO()),
                contextlib.redirect_stderr(io.StringIO()),
            ):
                dist.init_parallel_env()  # it prints a banner of flags
        return dist.get_rank(), dist.get_world_size()

    def connect(self, partition: Sequence[Sequence[int]]) -> Transport:
        size = len(partition[0])
        if self._device == "cpu":
            return PaddleTransport(self._gloo_group(partition), size, _GlooThread(self._timeout))
        limit = timedelta(seconds=self._timeout)
        groups = [dist.new_group(list(ranks), timeout=limit) for ranks in partition]
        own = next(group for group in groups if group.is_member())
        return PaddleTransport(own.process_group, size, lambda call: call(False).wait)

    def seed(self, seed: int) -> None:
        paddle.seed(seed)

    def random_state(self) -> Any:
        return paddle.get_rng_state()

    def set_random_state(self, state: Any) -> None:
        paddle.set_rng_state(state)

    def _gloo_group(self, partition: Sequence[Sequence[int]]) -> Any:
        """Rank 0 serves one store for each group."""
        rank, host = dist.get_rank(), environment.required("PADDLE_MASTER").rpartition(":")[0]
        ports = []
        for _ in partition:
            ports.append(environment.free_port() if rank == 0 else 0)
            if rank == 0:
                self._stores.append(private.open_store(host, ports[-1], True, self._timeout))
        shared = paddle.to_tensor(ports)
        dist.all_reduce(shared)
        index, ranks = next(each for each in enumerate(partition) if rank in each[1])
        store = private.open_store(host, int(shared[index]), False, self._timeout)
        self._stores.append(store)
        return private.gloo_group(store, ranks.index(rank), len(ranks), next(self._group_numbers))
