"""The rows of `speed.py` for one card: the compiled step against PyTorch's fastest recipes.

Every rival keeps fp32 weights and moments, clips at 1 and reads its loss in each step. They run one
after the other, since they would not fit on a card together.
"""

from __future__ import annotations

import dataclasses
import gc
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch

import polymp
from peers import Step, Work, compiled
from polymp import models
from timing import report

LR = 3e-4
WARM_UP = 20
"""Past compiling, and past the 16 steps in which FP8's history fills."""
LOSS_TOLERANCE = 5e-2


def llama(vocabulary: int, width: int, hidden: int, layers: int, *heads: int) -> models.LlamaConfig:
    queries, keys = heads
    sizes = vocabulary, width, hidden, layers, queries, keys
    return models.LlamaConfig(*sizes, tie_word_embeddings=True)


def in_polymp(work: Work) -> Step:
    with polymp.current_mesh().random.without_initial_weights():
        model = models.Llama(work.config)
    polymp.load_weights(model, work.weights)
    return _step_of(model, models.next_token_loss, work)


def in_polymp_bf16(work: Work) -> Step:
    return in_polymp(dataclasses.replace(work, precision="bf16"))


def stock_in_polymp(work: Work) -> Step:
    def loss_fn(model: compiled.StockLlama, batch: dict[str, polymp.Tensor]) -> object:
        return model(batch["tokens"], batch["targets"])

    return _step_of(compiled.StockLlama(work), loss_fn, work)


def _step_of(model: polymp.nn.Module, loss_fn: Callable[..., object], work: Work) -> Step:
    optimizer, precision = polymp.AdamW(work.lr), work.precision
    trainer = polymp.Trainer(
        model, loss_fn, optimizer=optimizer, precision=precision, max_grad_norm=1.0, compile=True
    )

    def step(batch: object) -> float:
        loss = trainer.step(batch).loss
        if trainer.steps == WARM_UP:
            plan = trainer.plan()
            print(f"  ({len(plan['compiled'])} layers compiled, replayed: {plan['replayed']})")
        return loss

    return step


@dataclass(frozen=True)
class Row:
    config: models.LlamaConfig
    batch: tuple[int, int]
    rivals: Mapping[str, Callable[[Work], Step]]
    precision: str = "bf16"


_1B = llama(128256, 2048, 8192, 16, 32, 8)
_TOY = llama(256, 64, 128, 2, 4, 2), (2, 32)
_BLOCKS = {"polymp": in_polymp, "compiled blocks": compiled.blocks}
ROWS = {
    "1B, bf16": Row(_1B, (4, 2048), _BLOCKS),
    "135M, bf16": Row(
        llama(49152, 576, 1536, 30, 9, 3), (8, 1024), _BLOCKS | {"a CUDA graph": compiled.graphed}
    ),
    "Wide, FP8": Row(
        llama(32768, 4096, 14336, 6, 32, 8),
        (4, 2048),
        {"polymp": in_polymp, "torchao": compiled.torchao, "polymp in bf16": in_polymp_bf16},
        "fp8",
    ),
    "transformers' 1B, bf16": Row(
        _1B, (4, 2048), {"polymp": stock_in_polymp, "a plain loop": compiled.stock_loop}
    ),
}


def compare(title: str, row: Row, device: str, rounds: int) -> None:
    """On a CPU the row runs at a toy size, which shows only that it works."""
    config, (sequences, length) = (row.config, row.batch) if device == "cuda" else _TOY
    mesh = polymp.init(seed=0, device=device)
    state = models.Llama(config).state_dict()
    weights = {name: polymp.to_numpy(each) for name, each in state.items()}
    del state
    work = Work(config, weights, length, row.precision, mesh.device, 1, LR)
    # From a tenth of the vocabulary, so that there is something to learn.
    shape = WARM_UP + rounds, sequences, length + 1
    tokens = np.random.default_rng(0).integers(0, config.vocab_size // 10, shape)
    seconds, losses, peaks = {}, {}, {}
    for name, rival in row.rivals.items():
        gc.collect()
        if device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        seconds[name], losses[name] = _timed(rival(work), tokens, device)
        peaks[name] = torch.cuda.max_memory_allocated() / 2**30 if device == "cuda" else 0
    report(title, seconds)
    if device == "cuda":
        print("  peak GiB: " + ", ".join(f"{peak:.1f}" for peak in peaks.values()))
    ends = [each[-1] for each in losses.values()]
    print(f"  loss from {losses['polymp'][0]:.4f} to {', '.join(f'{end:.4f}' for end in ends)}")
    if not np.ptp(ends) < LOSS_TOLERANCE:
        sys.exit("The losses differ.")


def _timed(step: Step, tokens: np.ndarray, device: str) -> tuple[list[float], list[float]]:
    seconds, losses = [], []
    for rows in tokens:
        started = time.perf_counter()
        losses.append(step({"tokens": rows[:, :-1], "targets": rows[:, 1:]}))
        if device == "cuda":  # the loss may be ready before the update has run
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return seconds[WARM_UP:], losses
