"""Timing rivals in turns, so that a machine's drift falls on all of them alike."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

import polymp


def turn_about(
    cases: Mapping[str, Callable[[], object]], rounds: int = 21, warm_up: int = 3
) -> dict[str, list[float]]:
    """Each case's seconds in each round."""
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(warm_up + rounds):
        for name, case in cases.items():
            polymp.current_mesh().world_group.barrier()
            started = time.perf_counter()
            case()
            seconds[name].append(time.perf_counter() - started)
    return {name: times[warm_up:] for name, times in seconds.items()}


def report(title: str, seconds: Mapping[str, list[float]]) -> None:
    """The ratio of each other median to the first, and the quartiles of the rounds' ratios."""
    (first, ours), *others = seconds.items()
    print(f"{title}\n  {first:24}{np.median(ours) * 1e3:9.2f} ms")
    for name, theirs in others:
        low, high = np.percentile(np.divide(theirs, ours), [25, 75])
        ratio = f"{np.median(theirs) / np.median(ours):.2f}x ({low:.2f} to {high:.2f})"
        print(f"  {name:24}{np.median(theirs) * 1e3:9.2f} ms   {ratio}", flush=True)


def hardware(device: str) -> str:
    backend = polymp.backend()
    if device == "cuda":
        import torch

        return f"{backend.name} {backend.version} on {torch.cuda.get_device_name()}"
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"{backend.name} {backend.version} on {cores} cores of {found[1] if found else 'a CPU'}"
