"""Prints, for each layout, the bytes that a bf16 step sends: as `plan()` says, and as counted.

polymp launch --nproc 2 traffic.py sockets|calls

"sockets" asks the kernel. "calls" watches what torch.distributed is asked to do, which is for
NCCL's path, since gloo would send other amounts than NCCL for the same calls.
"""

import contextlib
import json
import os
import socket
import stat
import struct
import sys

import numpy as np
from torch.utils._python_dispatch import TorchDispatchMode

import polymp
from polymp import models
from polymp.support.tree import tree_leaves

CONFIG = models.LlamaConfig(512, 128, 256, 2, 4, tie_word_embeddings=False)
LAYOUTS = {
    "zero 1": ({}, 1),
    "zero 2": ({}, 2),
    "zero 3": ({}, 3),
    "tp": ({"tp": 2}, 0),
    "sp": ({"tp": 2, "sequence_parallel": True}, 0),
}
ROWS = np.random.default_rng(0).integers(0, 512, (4, 65))
BYTES_ACKED_AT = 120  # in Linux's struct tcp_info
# The argument that is sent, and how many times its bytes a ring of two ranks sends.
CALLS = {
    "allreduce_": (0, 1),
    "_allgather_base_": (1, 1),
    "_reduce_scatter_base_": (1, 0.5),
    "alltoall_base_": (1, 0.5),
}


def socket_bytes():
    polymp.current_mesh().world_group.barrier()  # so that all has arrived
    total = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode):
                continue
            with socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as each:
                info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            total += struct.unpack_from("Q", info, BYTES_ACKED_AT)[0]
    return total


class Calls(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            position, times = CALLS[operator.overloadpacket.__name__]
            self.bytes += times * sum(each.nbytes for each in tree_leaves(args[position]))
        return operator(*args, **kwargs or {})


results = {}
for name, (layout, zero) in LAYOUTS.items():
    for emulate in (True, False) if name in ("zero 3", "sp") else (True,):
        polymp.init(seed=0, **layout)
        model = models.Llama(CONFIG)
        parameters = sum(each.numel() for each in model.parameters())
        options = {"precision": "bf16", "emulate": emulate, "zero": zero}
        trainer = polymp.Trainer(model, models.next_token_loss, **options)
        batch = {"tokens": ROWS[:, :-1], "targets": ROWS[:, 1:]}
        trainer.step(batch)
        before = socket_bytes()
        with Calls() if sys.argv[1] == "calls" else contextlib.nullcontext() as calls:
            trainer.step(batch)
        counted = calls.bytes if calls else socket_bytes() - before
        units = parameters if zero else batch["tokens"].size * CONFIG.hidden_size
        plan = trainer.plan()
        results[name + ", native" * (not emulate)] = {
            "counted": 2 * counted / units,  # without the factor (n - 1) / n
            "planned": 2 * plan["sent_bytes"] / units,
            "calls": plan["collective_calls"],
        }
if polymp.current_mesh().rank == 0:
    print(json.dumps(results))
