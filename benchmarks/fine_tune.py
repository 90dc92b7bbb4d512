"""The row of `speed.py` for polymp's main job: 48 chats, and a Llama of SmolLM2's shape.

Each rival has a process of its own, for its peak memory, and they take turns step by step. The
first pass warms up and compiles. The weights are seeded, so nothing is downloaded.
"""

from __future__ import annotations

import multiprocessing
import resource
import sys
import time
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from statistics import NormalDist

import numpy as np

import polymp
from peers import LORA_RANK, Work
from polymp import models, ops, registry
from polymp.data.batches import Batching, PackedChats
from polymp.data.chats import IGNORED
from polymp.interfaces.types import Array
from polymp.models.memory import parameter_count

CONFIG = models.LlamaConfig(49152, 576, 1536, 30, 9, 3, tie_word_embeddings=True)
OWN = "polymp", "8-bit", "lora"
ROWS = {
    "chats": ("polymp", "tuned", "padded"),
    "LoRA": ("lora", "with_peft"),
    "8-bit state": ("polymp", "8-bit"),
}
BATCH, LR = 8, 2e-5
CHATS, TOKENS, LONGEST, ANSWERED = 48, 5436, 259, 1746
_SPREAD = 0.39  # of the logarithm of a chat's length
LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2}

_step: Callable[[Sequence[int]], float]
"""In a rival's process, trains on the chats with these numbers."""


def rows_and_bounds() -> tuple[Array, Array]:
    """Random chats of log-normal lengths: each position's (token, target), and their bounds."""

    def apportioned(total: int, shares: Array) -> Array:
        edges: Array = np.round(np.cumsum([0, *shares]) * total / shares.sum())
        return np.diff(edges.astype(np.int64))

    random, normal = np.random.default_rng(0), NormalDist(0, _SPREAD)
    others = np.exp([normal.inv_cdf((n + 0.5) / CHATS) for n in range(CHATS - 1)])
    lengths = random.permutation([*apportioned(TOKENS - LONGEST, others), LONGEST])
    answers = apportioned(ANSWERED, lengths * random.uniform(0.15, 0.5, CHATS))
    ids, bounds = random.integers(1000, 1200, TOKENS + 1), np.cumsum([0, *lengths])
    is_answer = np.arange(TOKENS) >= np.repeat(bounds[1:] - answers, lengths)
    return np.stack([ids[:-1], np.where(is_answer, ids[1:], IGNORED)], 1), bounds


def in_polymp(rival: str, precision: str, device: str) -> Callable[[Sequence[int]], float]:
    """As `polymp train --clip 1` runs it. An adapter's base has the weights of the `precision`."""
    model = models.Llama(CONFIG)
    if rival == "lora":
        for weight in model.parameters():
            polymp.backend().tensors.set_storage_(weight, ops.astype(ops.detach(weight), precision))
        polymp.add_lora(model, LORA_RANK)
    trainer = polymp.Trainer(
        model,
        models.next_token_loss,
        optimizer=polymp.AdamW(LR, state_bits=8 if rival == "8-bit" else 32),
        precision=precision,
        max_grad_norm=1.0,
        compile="auto",
        engine="eager" if device == "cpu" else None,
    )
    chats = PackedChats(*rows_and_bounds(), multiple=1)
    batching = Batching(BATCH, for_graph=trainer.plan()["engine"] == "graph")
    return lambda indices: trainer.step(chats.batch(indices, batching)).loss


def _set_up(rival: str, precision: str, device: str) -> None:
    global _step
    mesh = polymp.init(seed=0, device=device)
    if rival in OWN:
        _step = in_polymp(rival, precision, device)
        return
    from peers import fine_tuning  # it needs PyTorch

    rows, bounds = rows_and_bounds()
    weights = {name: polymp.to_numpy(w) for name, w in models.Llama(CONFIG).state_dict().items()}
    work = Work(CONFIG, weights, LONGEST, precision, mesh.device, 1, LR)
    chats, step = np.split(rows, bounds[1:-1]), getattr(fine_tuning, rival)(work)
    _step = lambda indices: step([chats[index] for index in indices])  # noqa: E731


def _timed_step(indices: Sequence[int], device: str) -> tuple[float, float, float]:
    """The loss, the seconds, and the peak GiB so far."""
    started, loss = time.perf_counter(), _step(indices)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if device == "cuda":
        cuda = sys.modules[registry.selected().framework].cuda
        cuda.synchronize()  # the loss may be ready before the update has run
        peak = cuda.max_memory_allocated()
    return loss, time.perf_counter() - started, peak / 2**30


def _matmul_speed(precision: str, device: str) -> float:
    """Operations a second, in the best of some large products."""
    size = 8192 if device == "cuda" else 2048
    x = ops.ones([size, size], precision)
    seconds = timeit.repeat(lambda: polymp.to_numpy(ops.linear(x, x)[0, :1]), number=1, repeat=9)
    return 2 * size**3 / min(seconds)


def compare(title: str, rivals: Sequence[str], precision: str, device: str, passes: int) -> None:
    rivals = [name for name in rivals if name in OWN or registry.selected().name == "torch"]
    spawn, chats = multiprocessing.get_context("spawn"), PackedChats(*rows_and_bounds(), multiple=1)
    pools = [ProcessPoolExecutor(1, spawn, _set_up, (name, precision, device)) for name in rivals]
    batches = [chats.training_order(0, seen, BATCH) for seen in range(0, CHATS, BATCH)]
    steps = [
        [pool.submit(_timed_step, indices, device).result() for pool in pools]
        for indices in batches * (1 + passes)
    ]
    matmul_speed = pools[0].submit(_matmul_speed, precision, device).result()
    for pool in pools:
        pool.shutdown()
    losses, seconds, peaks = np.transpose(steps)  # each by rival and step
    first, *later = seconds.reshape(len(rivals), -1, len(batches)).sum(2).T
    a_pass, head = np.median(later, 0), CONFIG.vocab_size * CONFIG.hidden_size
    passes_a_weight = 4 if "lora" in rivals else 6  # a frozen weight gets no gradient
    needed = passes_a_weight * ((parameter_count(CONFIG) - head) * TOKENS + head * ANSWERED)
    print(f"{title}\n  one large product runs at {matmul_speed / 1e9:,.0f} GFLOP/s")
    for n, name in enumerate(rivals):
        print(
            f"  {name:10}{a_pass[n]:7.2f} s a pass ({first[n]:.2f} in the first)"
            f"   {a_pass[n] / a_pass[0]:.2f}x"
            f"   {needed / a_pass[n] / matmul_speed:.0%} of that speed"
            f"   peak {peaks[n, -1]:.2f} GiB   loss {losses[n, 0]:.4f} to {losses[n, -1]:.4f}",
            flush=True,
        )
    # Adapters start from other random numbers, and 8-bit state is rounded.
    tolerance = LOSS_TOLERANCE[precision] if set(rivals) <= set(ROWS["chats"]) else 0.1
    if not np.ptp(losses, axis=0).max() < tolerance:
        sys.exit(f"The losses differ: {losses.tolist()}")
