"""Peak memory of a training step, against each framework's own tools.

    python benchmarks/memory.py          # on the backend that POLYMP_BACKEND selects

Each case trains a 50M-parameter Llama for a few steps in fresh processes. Its figure is the peak of
the ranks' summed PSS, sampled from outside, less what they used once the imports had run. With
`--device cuda`, on PyTorch, it is the peak that the allocator reports; all ranks use one card.
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import polymp
from polymp import models, registry
from polymp.launch.supervisor import started_ranks

CONFIG = models.LlamaConfig(8192, 640, 1728, 8, 10)
STEPS = 3  # the moments exist from the second on
TIME_LIMIT = 900
# Freed tensors go back to the system at once, for every case alike.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "65536"}


@dataclass(frozen=True)
class Case:
    tool: str = "polymp"
    options: dict[str, Any] = field(default_factory=dict)
    ranks: int = 2
    tokens: tuple[int, int] = (1, 64)
    """Sequences and their length, per rank."""
    against: str | None = None


BF16 = {"precision": "bf16"}
ZERO = {
    "DDP, autocast": Case("ddp", BF16),
    "ZeRO 2, bf16": Case(options={**BF16, "zero": 2, "emulate": False}, against="DDP, autocast"),
    "ZeRO 2, bf16 emulated": Case(
        options={**BF16, "zero": 2, "emulate": True}, against="DDP, autocast"
    ),
    "FSDP2, bf16": Case("fsdp", BF16),
    "ZeRO 3, bf16": Case(options={**BF16, "zero": 3, "emulate": False}, against="FSDP2, bf16"),
    "ZeRO 3, bf16 emulated": Case(
        options={**BF16, "zero": 3, "emulate": True}, against="FSDP2, bf16"
    ),
    "FSDP2, fp32": Case("fsdp"),
    "ZeRO 3, fp32": Case(options={"zero": 3}, against="FSDP2, fp32"),
}
RECOMPUTE = {
    "no recompute": Case(tokens=(4, 256)),
    "recompute": Case(options={"recompute": True}, tokens=(4, 256), against="no recompute"),
}
CASES = ZERO | RECOMPUTE


def polymp_step(case: Case) -> Callable[[Any], float]:
    trainer = polymp.Trainer(models.Llama(CONFIG), models.next_token_loss, **case.options)
    return lambda batch: trainer.step(batch).loss


def pytorch_step(case: Case) -> Callable[[Any], float]:
    import torch
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model: Any = models.Llama(CONFIG)
    is_half = case.options == BF16
    if case.tool == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        policy = (
            MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            if is_half
            else MixedPrecisionPolicy()
        )
        for unit in (*model.model.layers, model):
            fully_shard(unit, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(batch: Any) -> float:
        with torch.autocast(next(model.parameters()).device.type, torch.bfloat16, enabled=is_half):
            loss = models.next_token_loss(model, {k: polymp.tensor(v) for k, v in batch.items()})
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(polymp.to_numpy(polymp.current_mesh().dp_group.all_reduce(loss, "mean")))

    return step


def run_rank(case: Case, parent: Connection, device: str) -> None:
    if device == "cuda":
        import torch

        torch.distributed.init_process_group("gloo")  # NCCL refuses two ranks on a card
    mesh = polymp.init(seed=0, device="cpu" if device == "cpu" else "cuda:0")
    if polymp.backend().name == "torch":  # for every case, so that none is charged for them
        import torch._dynamo
        import torch.distributed.fsdp
    parent.send("imported")
    parent.recv()
    step = (polymp_step if case.tool == "polymp" else pytorch_step)(case)
    sequences, length = case.tokens
    rows = np.random.default_rng(mesh.rank).integers(0, CONFIG.vocab_size, (sequences, length + 1))
    losses = [step({"tokens": rows[:, :-1], "targets": rows[:, 1:]}) for _ in range(STEPS)]
    parent.send((torch.cuda.max_memory_allocated() / 2**20 if device == "cuda" else 0, losses[-1]))
    parent.recv()


def pss_mib(pid: int) -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


def measure(name: str, device: str) -> tuple[float, float]:
    """The peak per rank in MiB, and the last loss."""
    ours, theirs = zip(*(Pipe() for _ in range(CASES[name].ranks)), strict=True)
    descriptors = [each.fileno() for each in theirs]
    command = sys.executable, __file__, "--device", device, "--rank-of", name
    commands = [[*command, "--fd", str(n)] for n in descriptors]
    with started_ranks(commands, descriptors) as ranks:
        for connection in theirs:
            connection.close()
        for connection in ours:
            connection.recv()
        peak = baseline = sum(pss_mib(rank.pid) for rank in ranks)
        for connection in ours:
            connection.send("go")
        deadline = time.monotonic() + TIME_LIMIT
        while not all(connection.poll(0.002) for connection in ours):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{name} took more than {TIME_LIMIT} s.")
            peak = max(peak, sum(pss_mib(rank.pid) for rank in ranks))
        on_card, loss = ours[0].recv()
        return on_card or (peak - baseline) / len(ranks), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="Run the cases whose name contains this.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    parser.add_argument("--fd", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank_of:
        run_rank(CASES[arguments.rank_of], Connection(arguments.fd), arguments.device)
        return
    os.environ.update(ALLOCATOR)
    peaks: dict[str, float] = {}
    for name, case in (CASES if registry.selected().name == "torch" else RECOMPUTE).items():
        if arguments.only in name:
            peaks[name], loss = measure(name, arguments.device)
            ratio = (
                f"{peaks[name] / peaks[case.against]:.2f} x {case.against}"
                if case.against in peaks
                else ""
            )
            print(f"{name:24}{peaks[name]:7.0f} MiB a rank   loss {loss:.3f}   {ratio}", flush=True)


if __name__ == "__main__":
    main()
