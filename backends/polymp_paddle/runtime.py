"""Paddle's devices, random state and communication, over paddle.distributed."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import queue
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Literal

import paddle
import paddle.distributed as dist

from polymp.distributed import environment
from polymp.interfaces.runtime import Runtime, Transport, Wait
from polymp_paddle import launchers, private
from polymp_paddle.tensors import place

_HOST = -1  # in the place of a card's number, in a generator's state


class PaddleTransport(Transport):
    """The transport over one of Paddle's process groups, which cards use as it is."""

    needs_watchdog = True  # Paddle's own time limit for NCCL only writes to its log

    # Over gloo, half formats are summed wrongly and an int16 kills the process.
    dtypes = ("float32", "float64", "int64", "int32")

    def __init__(self, group: Any, size: int) -> None:
        self._group, self._size = group, size

    def all_reduce_(self, tensor: paddle.Tensor, op: Literal["sum", "max"]) -> Wait:
        return self._start(
            functools.partial(self._group.all_reduce, tensor, private.REDUCE_OPS[op])
        )

    def all_gather(self, tensor: paddle.Tensor) -> paddle.Tensor:
        return self.start_all_gather(tensor)()

    def start_all_gather(self, tensor: paddle.Tensor) -> Callable[[], paddle.Tensor]:
        joined = paddle.empty([self._size * tensor.shape[0]], tensor.dtype)
        wait = self._start(functools.partial(self._group.all_gather_into_tensor, joined, tensor))
        return lambda: (wait(), joined, tensor)[1]  # the input must live until then

    def broadcast_(self, tensor: paddle.Tensor, source: int) -> None:
        self._start(functools.partial(self._group.broadcast, tensor, source))()

    def send(self, tensor: paddle.Tensor, target: int) -> None:
        group, peer = self._route_to(target)
        self._start_in_pair(functools.partial(group.send, tensor, peer))()

    def receive_(self, tensor: paddle.Tensor, source: int) -> None:
        group, peer = self._route_to(source)
        self._start_in_pair(functools.partial(group.recv, tensor, peer))()

    def _start(self, call: Callable[..., Any]) -> Wait:
        task = call(False)

        def wait() -> None:
            # Wait here, since a later call might wait for the card with the watchdog's GIL held.
            task.wait()
            started = time.monotonic()
            while not task.is_completed():
                time.sleep(min((time.monotonic() - started) / 10, 0.1))

        return wait

    def _start_in_pair(self, call: Callable[..., Any]) -> Wait:
        return self._start(call)

    def _route_to(self, peer: int) -> tuple[Any, int]:
        return self._group, peer


class _StoreBarrier:
    """A barrier in the store, where ranks wait for each other before a gloo call.

    gloo itself gives up on a peer after 30 s, whatever timeout it is given.
    """

    def __init__(self, store: Any, timeout: float) -> None:
        self._store, self._timeout = store, timeout
        self._expected: Counter[str] = Counter()

    def wait_for(self, name: str, count: int) -> None:
        self._expected[name] += count
        arrived, started = self._store.add(name, 1), time.monotonic()
        while arrived < self._expected[name]:
            if (waited := time.monotonic() - started) > self._timeout:
                raise TimeoutError
            time.sleep(min(waited / 10, 0.1))
            arrived = self._store.add(name, 0)


class GlooTransport(PaddleTransport):
    """The transport for CPUs.

    Paddle's gloo calls block but release the GIL, so a thread lets them overlap other work.
    """

    needs_watchdog = False

    def __init__(
        self, address: tuple[str, int], rank: int, size: int, number: int, timeout: float
    ) -> None:
        """Join the group, which reserves `size * size` gloo group ids from `number` on."""
        store = private.open_store(*address, False, timeout)
        self._barrier = _StoreBarrier(private.open_low_latency_store(*address, timeout), timeout)
        self._barrier.wait_for("all", size)
        super().__init__(private.gloo_group(store, rank, size, number), size)
        self._store, self._rank, self._number, self._timeout = store, rank, number, timeout
        self._pairs: dict[int, Any] = {}
        self._calls: queue.SimpleQueue[tuple[Callable[..., Any], Future[None]]] = (
            queue.SimpleQueue()
        )
        # A daemon, unlike an executor's thread, cannot keep a failed rank from exiting.
        threading.Thread(target=self._serve, name="polymp-gloo", daemon=True).start()

    def _route_to(self, peer: int) -> tuple[Any, int]:
        """Return a group of this rank and `peer` alone, and the peer's rank in it.

        A gloo group tags its calls by counting them, so a send within the whole group would put
        the other ranks out of step.
        """
        low, high = sorted((self._rank, peer))
        self._submit(functools.partial(self._barrier.wait_for, f"{low} and {high}", 2))()
        if peer not in self._pairs:
            number = self._number + low * self._size + high
            self._pairs[peer] = private.gloo_group(self._store, int(self._rank == high), 2, number)
        return self._pairs[peer], int(peer == high)

    def _start(self, call: Callable[..., Any]) -> Wait:
        def run() -> None:
            self._barrier.wait_for("all", self._size)
            call(True)

        return self._submit(run)

    def _start_in_pair(self, call: Callable[..., Any]) -> Wait:
        return self._submit(functools.partial(call, True))

    def _submit(self, call: Callable[..., Any]) -> Wait:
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
            call()
        except Exception as error:
            done.set_exception(error)
        else:
            done.set_result(None)


class PaddleRuntime(Runtime):
    def __init__(self) -> None:
        self._stores: list[Any] = []
        self._next_group_id = 1000  # clear of those that new_group hands out

    def cuda_devices(self) -> int:
        return paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0

    def assigned_card(self) -> int | None:
        return self._assigned_card

    @functools.cached_property
    def _assigned_card(self) -> int | None:
        return launchers.selected_card()  # only once, since `start` overwrites the flag

    def start(self, device: str, timeout: float) -> tuple[int, int]:
        self._device, self._timeout = device, timeout
        paddle.set_device(place(device))
        if device != "cpu":  # in Paddle 3.3, those kernels overrun a buffer
            paddle.set_flags({"FLAGS_use_stride_compute_kernel": False})
        self._card = int(device.partition(":")[2] or 0)
        launchers.describe_run()
        if dist.get_world_size() > 1 and not dist.is_initialized():
            _end_quietly_on_sigterm()
            launchers.wait_for_rank_zero()
            os.environ.setdefault("PADDLE_DISTRI_BACKEND", "gloo" if device == "cpu" else "nccl")
            os.environ[launchers.SELECTED_CARDS] = str(self._card)  # Paddle moves to that card
            with (
                contextlib.redirect_stdout(io.StringIO()),
                contextlib.redirect_stderr(io.StringIO()),
            ):
                dist.init_parallel_env()  # it prints a banner of flags
        return dist.get_rank(), dist.get_world_size()

    def connect(self, partition: Sequence[Sequence[int]]) -> Transport:
        if self._device == "cpu":
            return self._connect_gloo(partition)
        groups = [dist.new_group(list(ranks)) for ranks in partition]
        own = next(group for group in groups if group.is_member())
        return PaddleTransport(own.process_group, len(partition[0]))

    def seed(self, seed: int) -> None:
        paddle.seed(seed)

    @contextlib.contextmanager
    def keeping_host_generator(self) -> Iterator[None]:
        host = paddle.get_rng_state("cpu")
        yield
        if self._device != "cpu":
            paddle.set_rng_state(host, "cpu")

    def random_state(self) -> list[Any]:
        """Take only this rank's generator, of the list that has one for each visible card."""
        own = paddle.get_rng_state(place(self._device))[self._card]
        return [own] if self._device == "cpu" else [own, *paddle.get_rng_state("cpu")]

    def set_random_state(self, state: list[Any]) -> None:
        states = paddle.get_rng_state(place(self._device))
        states[self._card], *host = state
        paddle.set_rng_state(states, place(self._device))
        if host:
            paddle.set_rng_state(host, "cpu")

    def encode_random_state(self, state: list[Any]) -> list[Any]:
        return [each.__getstate__() for each in state]

    def decode_random_state(self, encoded: list[Any]) -> list[Any]:
        """An older checkpoint has a state for each card. Take the one that has drawn."""
        device, seed, offset, engine = max(encoded, key=lambda fields: fields[2])
        if self._device == "cpu":
            return [private.generator_state((device, seed, offset, engine))]
        host = [tuple(fields) for fields in encoded if fields[0] == _HOST]
        return list(map(private.generator_state, [(self._card, seed, offset, engine), *host]))

    def _connect_gloo(self, partition: Sequence[Sequence[int]]) -> Transport:
        """Connect each group through a store of its own, which global rank 0 serves."""
        rank, host = dist.get_rank(), environment.required("PADDLE_MASTER").rpartition(":")[0]
        ports = []
        for _ in partition:
            ports.append(environment.free_port() if rank == 0 else 0)
            if rank == 0:
                self._stores.append(private.open_store(host, ports[-1], True, self._timeout))
        shared = paddle.to_tensor(ports)
        dist.all_reduce(shared)
        index, ranks = next(each for each in enumerate(partition) if rank in each[1])
        address = host, int(shared[index])
        number, self._next_group_id = self._next_group_id, self._next_group_id + len(ranks) ** 2
        return GlooTransport(address, ranks.index(rank), len(ranks), number, self._timeout)


def _end_quietly_on_sigterm() -> None:
    """Remove Paddle's handler, which prints a C++ stack trace when a launcher ends a rank."""
    is_users = callable(signal.getsignal(signal.SIGTERM))
    if not is_users and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
