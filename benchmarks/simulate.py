"""One process plays one rank of 64 for an 8B Llama, through set-up and two steps in bf16.

    python benchmarks/simulate.py zero3      # or: mixed

The ranks are PyTorch's fake process group, which carries nothing, and the weights are zeros. So
the losses and times mean nothing, but the calls are those that NCCL would get, and the tensors
have their real sizes. A run takes minutes; THP_MEM_ALLOC_ENABLE=1 saves it many page faults.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.testing._internal.distributed.fake_pg import FakeStore

import polymp
from peaks import resident_bytes
from polymp import models
from polymp_torch import runtime

RANKS, TOKENS = 64, 8
CONFIG = models.LlamaConfig(128256, 4096, 14336, 32, 32, 8, tie_word_embeddings=False)
# The mesh, the ZeRO stage and the tokens. Under ZeRO 3 one process computes the whole model.
LAYOUTS: dict[str, tuple[dict[str, Any], int, int]] = {
    "zero3": ({}, 3, 1),
    "mixed": ({"tp": 8, "pp": 2}, 1, TOKENS),
}


class Mirror(runtime.TorchTransport):
    """Makes each call, and then fills in that every other rank has sent what this one did."""

    def start_all_gather(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        joined = super().start_all_gather(tensor)()
        joined.view(-1, len(tensor)).copy_(tensor)
        return lambda: joined

    def sum_shares_(self, tensor: torch.Tensor) -> Callable[[], object]:
        super().sum_shares_(tensor)()
        return lambda: tensor.zero_()

    def all_to_all(self, tensor: torch.Tensor) -> torch.Tensor:
        return super().all_to_all(tensor).copy_(tensor)

    def receive_(self, tensor: torch.Tensor, source: int) -> None:
        """The stage before describes a hidden state, and then sends zeros."""
        tensor.zero_()
        if tensor.dtype == torch.int64:
            described: Sequence[Any] = [[[1, TOKENS, CONFIG.hidden_size], "float32"]]
            text = json.dumps([described, [False, [True]]]).encode()
            tensor[0] = len(text)
            tensor.numpy()[1:].view(np.uint8)[: len(text)] = list(text)


def main(name: str) -> None:
    layout, zero, tokens = LAYOUTS[name]
    os.environ["POLYMP_TRANSPORT"] = "native"
    runtime.GlooTransport = Mirror  # type: ignore[misc, assignment]
    rank = RANKS // 2  # under "mixed", the first of the last stage, which has the loss
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
    mesh = polymp.init(seed=0, device="cpu", **layout)
    baseline = resident_bytes("VmRSS")
    with polymp.deferred_weights(), mesh.random.without_initial_weights():
        model = models.Llama(CONFIG)
    options: dict[str, Any] = {"precision": "bf16", "emulate": False, "zero": zero}
    trainer = polymp.Trainer(model, models.next_token_loss, **options)
    set_up = resident_bytes("VmHWM") - baseline
    for _ in range(2):  # the first finds the order of the weights
        assert not trainer.step(
            dict.fromkeys(["tokens", "targets"], np.ones((1, tokens), int))
        ).skipped
    plan = trainer.plan()
    sizes = {key: value for key, value in plan.items() if key.endswith("_bytes")}
    sizes |= {"peak in set-up": set_up, "peak": resident_bytes("VmHWM") - baseline}
    print(f"Simulated: dp {mesh.dp_size}, tp {mesh.tp_size}, pp {mesh.pp_size}, zero {zero}")
    for key, size in sizes.items():
        print(f"  {key:18}{size / 2**30:8.2f} GiB")
    print(f"  collective_calls  {plan['collective_calls']:8}")


if __name__ == "__main__":
    main(sys.argv[1])
