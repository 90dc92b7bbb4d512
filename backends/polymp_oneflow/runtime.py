"""OneFlow's devices, random state and communication. Importing OneFlow already joins the ranks."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from types import TracebackType
from typing import Literal

import oneflow as flow
from oneflow import sysconfig

from polymp.distributed.exits import exit_at_once
from polymp.distributed.watchdog import Watchdog
from polymp.interfaces.runtime import Runtime, Transport, Wait
from polymp.registry import backend
from polymp_oneflow import cards, private
from polymp_oneflow.graph import lifetime
from polymp_oneflow.randomness import Randomness, State


class OneFlowTransport(Transport):
    dtypes = ("float32", "float64", "int64", "int32")  # a half format aborts the process

    def __init__(self, ranks: Sequence[int], watchdog: Watchdog) -> None:
        self._ranks, self._watchdog = ranks, watchdog
        self._global_rank = flow.env.get_rank()
        super().__init__(backend().kernels, ranks.index(self._global_rank), len(ranks))

    def all_reduce_(self, tensor: flow.Tensor, op: Literal["sum", "max"]) -> Wait:
        if op == "max":  # OneFlow only sums
            result = self.all_gather(tensor).reshape(len(self._ranks), -1).amax(0)
        else:
            with self._watchdog.timing("all_reduce"):
                result = private.all_reduce(tensor, self._ranks)

        def wait() -> None:
            with self._completed("all_reduce"):
                private.assign(tensor, result)

        return wait

    def all_gather(self, tensor: flow.Tensor) -> flow.Tensor:
        parts = {self._global_rank: tensor}
        with self._completed("all_gather"):
            # One order of the pairs for everyone, so that no two ranks wait for each other.
            for source, target in itertools.permutations(self._ranks, 2):
                if source == self._global_rank:
                    flow.comm.send(tensor, target, send_meta=False)
                elif target == self._global_rank:
                    parts[source] = _receive(tensor, source)
        return flow.cat([parts[rank] for rank in self._ranks])

    def send(self, tensor: flow.Tensor, target: int) -> None:
        with self._completed("send"):
            flow.comm.send(tensor, self._ranks[target], send_meta=False)

    def receive_(self, tensor: flow.Tensor, source: int) -> None:
        with self._completed("receive"):
            private.assign(tensor, _receive(tensor, self._ranks[source]))

    @contextlib.contextmanager
    def _completed(self, operation: str) -> Iterator[None]:
        """Wait for the enclosed asynchronous operators here, where the watchdog times them."""
        with self._watchdog.timing(operation):
            yield
            private.synchronize()


class OneFlowRuntime(Runtime):
    def __init__(self, randomness: Randomness) -> None:
        self._randomness, self.watchdog = randomness, Watchdog()

    def cuda_devices(self) -> int:
        return flow.cuda.device_count()

    def card_problem(self, index: int) -> str | None:
        capability = flow.cuda.get_device_capability(index)
        built_with = sysconfig.get_cuda_version()
        return cards.missing_kernels(str(flow.__version__), built_with, capability)

    def start(self, device: str, timeout: float) -> tuple[int, int]:
        self._randomness.device = device
        if device != "cpu":
            flow.cuda.set_device(device)
        if flow.env.get_world_size() > 1:
            self.watchdog.start(flow.env.get_rank(), timeout)
            report = sys.excepthook

            def report_and_exit(
                kind: type[BaseException], error: BaseException, trace: TracebackType | None
            ) -> None:
                report(kind, error, trace)
                exit_at_once()

            sys.excepthook = report_and_exit
            atexit.register(_leave)  # runs before OneFlow's own, which waits
        return flow.env.get_rank(), flow.env.get_world_size()

    def connect(self, partition: Sequence[Sequence[int]]) -> Transport:
        own = next(ranks for ranks in partition if flow.env.get_rank() in ranks)
        return OneFlowTransport(own, self.watchdog)

    def seed(self, seed: int) -> None:
        self._randomness.seed(seed)

    def random_state(self) -> State:
        return self._randomness.save()

    def set_random_state(self, state: State) -> None:
        self._randomness.restore(state)

    def encode_random_state(self, state: State) -> tuple[int, ...]:
        return astuple(state)

    def decode_random_state(self, encoded: list[int]) -> State:
        return State(*encoded)

    def generator_mark(self) -> object:
        return self._randomness.mark()

    def is_tracing(self) -> bool:
        return private.is_tracing()


def _receive(like: flow.Tensor, source: int) -> flow.Tensor:
    return flow.comm.recv(source, shape=like.shape, dtype=like.dtype, device=like.device)


def _leave() -> None:
    if code := private.requested_exit_code():  # a rank that has failed waits for no one
        exit_at_once(code if isinstance(code, int) else 1)
    lifetime.destroy_all()


def restore_interrupt_handler() -> None:
    """Importing OneFlow makes Ctrl-C end the process, without a `KeyboardInterrupt`."""
    handler = signal.getsignal(signal.SIGINT)  # the last one that Python knows of
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, handler)
