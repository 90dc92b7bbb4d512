"""How long 100 small cases of `assert_same` take on all backends, against starting their workers.

POLYMP_PYTHON_TORCH, _PADDLE and _ONEFLOW name the backends' interpreters.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from polymp import nn
from polymp.testing import assert_same


def small_module(number: int) -> Any:
    width = 8 + 4 * (number // 4)
    builders: list[Callable[[], Any]] = [
        lambda: nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Dropout(0.1), nn.Linear(width, 8)),
        lambda: nn.Sequential(nn.Conv1d(6, width, 3), nn.BatchNorm1d(width), nn.ReLU()),
        lambda: nn.Attention(8, 2, causal=bool(number % 8 // 4), dropout=0.1),
        lambda: nn.LayerNorm(8, eps=1 / width),
    ]
    return builders[number % 4]()


def identity() -> Any:
    return nn.Identity()


def main() -> None:
    inputs = np.random.default_rng(0).standard_normal((100, 4, 6, 8))
    started = time.perf_counter()
    assert_same(identity, inputs[0])
    ready = time.perf_counter()
    for number, x in enumerate(inputs):
        assert_same(functools.partial(small_module, number), x)
    start, cases = ready - started, time.perf_counter() - ready
    print(f"start {start:.1f} s, 100 cases {cases:.1f} s: {cases / start:.1f} times as long")


if __name__ == "__main__":
    main()
