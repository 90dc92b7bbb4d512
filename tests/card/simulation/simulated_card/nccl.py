"""NCCL's process group, carried by gloo."""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from simulated_card import rules, state
from simulated_card.dispatch import below_autograd, mapped, on_host


def _carried(name):
    def call(self, *args):
        state.calls[f"nccl {name}"] += 1
        with below_autograd():
            return getattr(self.gloo, name)(*mapped(_checked_and_on_host, args))

    return call


def _checked_and_on_host(value):
    if not isinstance(value, torch.Tensor):
        return value
    own = torch.device("cuda", torch.cuda.current_device())
    rules.require(value.device == own, f"NCCL on {own} got a tensor on {value.device}")
    rules.require(value.is_contiguous(), "NCCL needs contiguous tensors")
    return on_host(value)


class Nccl(dist.ProcessGroup):
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)

    def _set_sequence_number_for_group(self):
        pass

    allreduce, broadcast, send, recv = map(_carried, ["allreduce", "broadcast", "send", "recv"])
    all_gather_single = _carried("_allgather_base")
    reduce_scatter_single = _carried("_reduce_scatter_base")
    all_to_all_single = _carried("alltoall_base")


def install():
    vars(dist.distributed_c10d).update(ProcessGroupNCCL=Nccl, _NCCL_AVAILABLE=True)
