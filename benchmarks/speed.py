"""Step times of polymp and of each framework's own tools, taking turns in the same processes.

    python benchmarks/speed.py                  # on the backend that POLYMP_BACKEND selects
    python benchmarks/speed.py --device cuda    # the rows of card.py, on PyTorch

Every rival trains the same Llama from the same weights on the same batches, and must end on the
same loss. A ratio above 1 means that polymp is faster. The chats of fine_tune.py use all cores, and
the other rows one thread a rank.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib
import itertools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import fine_tune
import polymp
from peers import Step, Work
from polymp import models, registry
from polymp.launch.supervisor import launch
from timing import hardware, report, turn_about

SMALL = models.LlamaConfig(4096, 384, 1024, 6, 6)
LR = 3e-4
# Freed memory stays in the process. Otherwise, luck decides which rival pays for page faults.
ALLOCATOR = dict.fromkeys(["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(2**30))
LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 2e-2}


@dataclass(frozen=True)
class Row:
    peers: tuple[str, ...]
    precision: str = "fp32"
    ranks: int = 1
    batch: tuple[int, int] = (4, 128)
    """Sequences and their length, per rank."""
    tp: int = 1
    transport: str = "shared"
    config: models.LlamaConfig = SMALL
    stages: tuple[int, ...] = (0,)
    """The ZeRO stages to try. The peers are held against the fastest."""


_DATA_PARALLEL = Row(("ddp", "accelerate", "fsdp2"), "bf16", ranks=2, stages=(0, 1, 2, 3))
_SHORT = Row(("plain",), batch=(1, 32))
ROWS: dict[str, dict[str, Row | None]] = {
    "torch": {
        "bf16, 2 ranks, 4x128": _DATA_PARALLEL,
        "bf16, 2 ranks, 1x32": dataclasses.replace(_DATA_PARALLEL, batch=(1, 32)),
        "bf16, 2 ranks, 1x32, native transport": dataclasses.replace(
            _DATA_PARALLEL, batch=(1, 32), transport="native"
        ),
        "bf16, 2 ranks, 4x128, ZeRO 3": Row(("fsdp2_resharding", "fsdp2"), "bf16", 2, stages=(3,)),
        "bf16, TP 2, 4x128": Row(("dtensor",), "bf16", ranks=2, tp=2),
        "fp32, 1 rank, 1x32": _SHORT,
        "bf16, 1 rank, 1x32": dataclasses.replace(_SHORT, precision="bf16"),
        "all-reduce of 64 MB": None,
    },
    "paddle": {
        "fp32, 1 rank, 4x128": Row(("plain",)),
        "fp32, 2 ranks, 4x128": Row(("data_parallel",), ranks=2, stages=(1,)),
        "fp32, 1 rank, 1x32": _SHORT,
    },
    "oneflow": {"fp32, 1 rank, 4x128": Row(("graph",)), "fp32, 1 rank, 1x32": _SHORT},
}


def polymp_step(row: Row, zero: int) -> tuple[Step, dict[str, object]]:
    """And the weights that it starts from."""
    polymp.init(seed=0, tp=row.tp, device="cpu")
    trainer = polymp.Trainer(
        models.Llama(row.config),
        models.next_token_loss,
        optimizer=polymp.AdamW(LR),
        precision=row.precision,
        zero=zero,
    )
    weights = {name: polymp.to_numpy(each) for name, each in trainer.state_dict().items()}
    return lambda batch: trainer.step(batch).loss, dict(weights)


def compare_training(title: str, row: Row, rounds: int) -> None:
    if row.precision == "bf16" and registry.capability("bf16", "cpu").support == "emulated":
        title += ": in fp32, because this CPU has no bf16 instructions and the peers would crawl"
        row = dataclasses.replace(row, precision="fp32")
    ours = {}
    for zero in row.stages:
        ours[f"polymp, ZeRO {zero}"], weights = polymp_step(row, zero)
    mesh = polymp.current_mesh()
    work = Work(row.config, weights, row.batch[1], row.precision, mesh.device, row.ranks, LR)
    peers = importlib.import_module(f"peers.on_{polymp.backend().name}")
    steps = ours | {name: getattr(peers, name)(work) for name in row.peers}
    losses: dict[str, list[float]] = {name: [] for name in steps}

    def batch(step: int) -> dict[str, Any]:
        """From a tenth of the vocabulary, so that there is something to learn."""
        data = np.random.default_rng([mesh.dp_rank, step])
        rows = data.integers(0, row.config.vocab_size // 10, (row.batch[0], row.batch[1] + 1))
        return {"tokens": rows[:, :-1], "targets": rows[:, 1:]}

    def take_turn(name: str) -> None:
        losses[name].append(steps[name](batch(len(losses[name]))))

    seconds = turn_about({name: functools.partial(take_turn, name) for name in steps}, rounds)
    last = polymp.tensor([each[-1] for each in losses.values()])
    means = dict(zip(steps, polymp.to_numpy(mesh.dp_group.all_reduce(last, "mean")), strict=True))
    if mesh.rank == 0:
        best = min(ours, key=lambda name: float(np.median(seconds[name])))
        report(title, {best: seconds[best]} | seconds)
        ends = ", ".join(f"{loss:.4f}" for loss in means.values())
        print(f"  loss from {losses[best][0]:.4f} to {ends}", flush=True)
    if not np.ptp(list(means.values())) < LOSS_TOLERANCE[row.precision]:
        sys.exit(f"The losses differ: {means}")


def compare_all_reduce(title: str, rounds: int) -> None:
    import torch

    group = polymp.init(device="cpu").world_group
    bucket: Any = group.allocate([64 * 10**6 // 4])[0]
    flat, copy = torch.ones_like(bucket.fill_(1)), torch.ones_like(bucket)
    cases: dict[str, Callable[[], object]] = {
        "polymp, a bucket": lambda: group.start_sum_(bucket)(),
        "polymp, any tensor": lambda: group.start_sum_(flat)(),
        "gloo": lambda: torch.distributed.all_reduce(flat),
        "memcpy": lambda: np.copyto(copy.numpy(), flat.numpy()),
    }
    seconds = turn_about(cases, rounds, warm_up=3)
    if group.rank == 0:
        report(title, seconds)
    if not (flat == bucket * bucket).all() or bucket[0] != 2.0 ** (rounds + 3):
        sys.exit("The sums are wrong.")


def compare_fine_tuning(only: str, device: str, passes: int) -> None:
    for (row, rivals), precision in itertools.product(fine_tune.ROWS.items(), ["bf16", "fp32"]):
        if only not in (title := f"{row}, {precision}"):
            continue
        if precision != "fp32" and registry.capability(precision, device).support == "emulated":
            print(f"{title}: not measured, because this backend only emulates it here")
        else:
            fine_tune.compare(title, rivals, precision, device, passes)


def compare_on_a_card(only: str, device: str, rounds: int) -> None:
    import card  # it needs PyTorch

    print(hardware(device), flush=True)
    for title, row in card.ROWS.items():
        if only in title:
            card.compare(title, row, device, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="Run the rows whose title contains this.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--toy", action="store_true", help="Run the card's rows, small, on a CPU.")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--passes", type=int, default=1, help="Timed passes over the chats.")
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.device == "cuda" or options.toy:
        compare_on_a_card(options.only, options.device, options.rounds)
        if not options.toy:
            compare_fine_tuning(options.only, options.device, options.passes)
        return
    rows = ROWS[registry.selected().name]
    if title := options.rank_of:
        if row := rows[title]:
            compare_training(title, row, options.rounds)
        else:
            compare_all_reduce(title, options.rounds)
        return
    os.environ.update(ALLOCATOR)
    print(hardware(options.device), flush=True)
    compare_fine_tuning(options.only, options.device, options.passes)
    for title, row in rows.items():
        if options.only in title:
            os.environ.update(OMP_NUM_THREADS="1", POLYMP_TRANSPORT=row.transport if row else "")
            command = [sys.executable, *sys.argv, "--rank-of", title]
            if code := launch(command, row.ranks if row else 2):
                sys.exit(code)


if __name__ == "__main__":
    main()
