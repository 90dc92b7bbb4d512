"""PyTorch's devices, random state and communication, over torch.distributed."""

from __future__ import annotations

import atexit
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from polymp.distributed import environment, exits, listening, network
from polymp.distributed.group import share_of
from polymp.interfaces.runtime import Mark, Runtime, Transport, Wait
from polymp_torch import SPEC, tracing

_ByPeer = Mapping[int, Sequence[torch.Tensor]]
_EXCHANGE_TAG = 1  # keeps these messages apart from those of `send`
_FEW_ELEMENTS = 4096  # a message to each rank would cost more than gloo's ring
# PyTorch's watchdog aborts a rank that waits, so polymp's must first name the one that has stalled.
_NCCL_GRACE = timedelta(seconds=60)
# Newer versions have renamed these, and warn of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class TorchTransport(Transport):
    """The transport over torch.distributed's collectives, as NCCL has them."""

    dtypes = ("float16", "bfloat16", "float32", "float64", "int64", "int32", "int8", "uint8")

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def all_reduce_(self, tensor: torch.Tensor, op: Literal["sum", "max"]) -> Wait:
        native = dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX
        return dist.all_reduce(tensor, native, self._group, async_op=True).wait

    def sum_shares_(self, tensor: torch.Tensor) -> Wait:
        ranks = self._group.size()
        missing = -tensor.numel() % ranks
        even = torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor
        own: Any = share_of(tensor, self._group.rank(), ranks)
        total = even.new_empty(len(even) // ranks)
        work = _reduce_scatter(total, even, group=self._group, async_op=True)
        return lambda: (work.wait(), own.copy_(total[: len(own)]))

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.start_all_gather(tensor)()

    def start_all_gather(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        joined = tensor.new_empty(self._group.size() * tensor.numel())
        work = _all_gather(joined, tensor, self._group, async_op=True)
        return lambda: (work.wait(), joined)[1]

    def all_to_all(self, tensor: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(tensor)
        dist.all_to_all_single(result, tensor, group=self._group)
        return result

    def broadcast_(self, tensor: torch.Tensor, source: int) -> None:
        dist.broadcast(tensor, group=self._group, group_src=source)

    def send(self, tensor: torch.Tensor, target: int) -> None:
        dist.send(tensor, group=self._group, group_dst=target)

    def receive_(self, tensor: torch.Tensor, source: int) -> None:
        dist.recv(tensor, group=self._group, group_src=source)


class NcclTransport(TorchTransport):
    """The transport for cards. A call only queues its work, and the rank waits somewhere later."""

    needs_watchdog = True

    def mark(self) -> Mark | None:
        if tracing.is_tracing() or torch.cuda.is_current_stream_capturing():
            return None
        # Unlike the collective's own handle, an event keeps no tensor alive.
        return torch.cuda.current_stream().record_event().query


class GlooTransport(TorchTransport):
    """The transport for CPUs, which scatters and gathers shards by sends between pairs of ranks.

    gloo's own collectives are slower, need one packed tensor, and send twice the bytes to scatter.
    """

    def sum_shares_(self, tensor: torch.Tensor) -> Wait:
        shares = [share_of(tensor, rank, self._group.size()) for rank in range(self._group.size())]
        own = shares[self._group.rank()]
        terms = {peer: [torch.empty_like(own)] for peer in self._other_ranks()}
        wait = self._start_exchange({peer: [shares[peer]] for peer in terms}, terms)

        def finish() -> None:
            wait()
            for (term,) in terms.values():
                own.add_(term)

        return finish

    def all_gather_shards_(self, runs: Sequence[Sequence[torch.Tensor]]) -> bool:
        own, others = runs[self._group.rank()], self._other_ranks()
        self._start_exchange(dict.fromkeys(others, own), {peer: runs[peer] for peer in others})()
        return True

    def start_all_gather(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        if tensor.numel() < _FEW_ELEMENTS:
            return super().start_all_gather(tensor)
        rows, others = tensor.new_empty(self._group.size(), tensor.numel()), self._other_ranks()
        wait = self._start_exchange({n: [tensor] for n in others}, {n: [rows[n]] for n in others})
        rows[self._group.rank()] = tensor
        return lambda: (wait(), rows.view(-1))[1]

    def _other_ranks(self) -> list[int]:
        return [rank for rank in range(self._group.size()) if rank != self._group.rank()]

    def _start_exchange(self, outgoing: _ByPeer, incoming: _ByPeer) -> Wait:
        calls = (self._group.recv, incoming), (self._group.send, outgoing)
        works = [
            call([tensor], peer, _EXCHANGE_TAG)
            for call, by_peer in calls
            for peer, tensors in by_peer.items()
            for tensor in tensors
            if tensor.numel()
        ]
        return lambda: [work.wait() for work in works]


class HostStagedTransport(TorchTransport):
    """The transport for ranks that share a card, which NCCL refuses. gloo carries host copies."""

    def all_reduce_(self, tensor: torch.Tensor, op: Literal["sum", "max"]) -> Wait:
        staged = tensor.cpu()
        wait = super().all_reduce_(staged, op)
        return lambda: (wait(), tensor.copy_(staged))

    def sum_shares_(self, tensor: torch.Tensor) -> Wait:
        return self.all_reduce_(tensor, "sum")

    def start_all_gather(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        wait = super().start_all_gather(tensor.cpu())
        return lambda: wait().to(tensor.device)

    def all_to_all(self, tensor: torch.Tensor) -> torch.Tensor:
        return super().all_to_all(tensor.cpu()).to(tensor.device)

    def broadcast_(self, tensor: torch.Tensor, source: int) -> None:
        staged = tensor.cpu()
        super().broadcast_(staged, source)
        tensor.copy_(staged)

    def send(self, tensor: torch.Tensor, target: int) -> None:
        super().send(tensor.cpu(), target)

    def receive_(self, tensor: torch.Tensor, source: int) -> None:
        staged = torch.empty_like(tensor, device="cpu")
        super().receive_(staged, source)
        tensor.copy_(staged)


class TorchRuntime(Runtime):
    can_share_card = True  # through HostStagedTransport

    def cuda_devices(self) -> int:
        return torch.cuda.device_count() if torch.cuda.is_available() else 0

    def start(self, device: str, timeout: float) -> tuple[int, int]:
        self._device, self._timeout = device, timedelta(seconds=timeout)
        self._generator_modules = [torch] if device == "cpu" else [torch.cuda, torch]
        if device != "cpu":
            torch.cuda.set_device(device)
        if environment.world_size() > 1 and (master := os.environ.get("MASTER_ADDR")):
            os.environ["MASTER_ADDR"] = listening.confine(SPEC, master)
        if not dist.is_initialized():
            if environment.world_size() == 1:
                return 0, 1
            for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"):
                environment.required(name)
            if environment.rank() == 0 and not environment.is_master_port_torchruns():
                network.check_free(environment.master_port(), "Set MASTER_PORT to a free one.")
            dist.init_process_group("gloo" if device == "cpu" else "nccl", timeout=self._timeout)
            atexit.register(_disconnect)
        self._shares_card = device != "cpu" and _any_card_is_shared(device)
        if self._shares_card and dist.get_rank() == 0:
            warnings.warn("Ranks share a card, so they talk through the host.", stacklevel=1)
        return dist.get_rank(), dist.get_world_size()

    def connect(self, partition: Sequence[Sequence[int]]) -> Transport:
        groups = [list(ranks) for ranks in partition]
        if self._device != "cpu" and not self._shares_card and "nccl" in dist.get_backend():
            limit = self._timeout + _NCCL_GRACE
            return NcclTransport(dist.new_subgroups_by_enumeration(groups, limit)[0])
        engine = "gloo" if self._shares_card else None
        own, _ = dist.new_subgroups_by_enumeration(groups, self._timeout, engine)
        if self._device == "cpu":
            return GlooTransport(own)
        return HostStagedTransport(own) if self._shares_card else TorchTransport(own)

    def connect_hosts(self, partition: Sequence[Sequence[int]]) -> Transport:
        groups = [list(ranks) for ranks in partition]
        return GlooTransport(dist.new_subgroups_by_enumeration(groups, self._timeout, "gloo")[0])

    def is_tracing(self) -> bool:
        return tracing.is_tracing()

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def keeping_host_generator(self) -> AbstractContextManager[object]:
        return torch.random.fork_rng([], enabled=self._device != "cpu")

    def random_state(self) -> list[torch.Tensor]:
        return [module.get_rng_state() for module in self._generator_modules]

    def set_random_state(self, state: list[torch.Tensor]) -> None:
        # A checkpoint of 0.2.0 or earlier has only the card's state.
        for module, each in zip(self._generator_modules, state, strict=False):
            module.set_rng_state(each)

    def encode_random_state(self, state: list[torch.Tensor]) -> str:
        return " ".join(bytes(each.tolist()).hex() for each in state)

    def decode_random_state(self, encoded: str) -> list[torch.Tensor]:
        states = (list(bytes.fromhex(each)) for each in encoded.split())
        return [torch.tensor(each, dtype=torch.uint8, device="cpu") for each in states]


def _any_card_is_shared(device: str) -> bool:
    cards = [""] * dist.get_world_size()
    own = str(torch.cuda.get_device_properties(device).uuid)
    dist.all_gather_object(cards, own, dist.new_group(backend="gloo"))
    return len(set(cards)) < len(cards)


def _disconnect() -> None:
    # Destroying an NCCL group waits for the other ranks, which are waiting for a failed one.
    if dist.is_initialized() and not (exits.has_failed() and "nccl" in dist.get_backend()):
        dist.destroy_process_group()
