"""How time and memory grow with ten times the parameters, and with ten times the tensors.

    python benchmarks/growth.py          # on the backend that POLYMP_BACKEND selects

Two ranks train a stack of square linear layers with ZeRO 1. The set-up includes the first step, and
memory is the peak resident size less that after the imports.
"""

from __future__ import annotations

import os
import resource
import statistics
import sys
import time

import numpy as np

import polymp
from polymp import nn, ops
from polymp.launch.supervisor import launch
from timing import hardware, turn_about

STACKS = {"base": (20, 512), "10 x parameters": (20, 1620), "10 x tensors": (200, 162)}
"""Layers and their width. The last has as many parameters as the first."""


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(name: str) -> None:
    mesh, (depth, width) = polymp.init(device="cpu"), STACKS[name]
    x, before, started = np.ones((8, width)), peak_mib(), time.perf_counter()
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
    trainer = polymp.Trainer(model, lambda m, x: ops.mean(m(x) ** 2), zero=1)
    trainer.step(x)
    set_up = time.perf_counter() - started
    step = statistics.median(turn_about({name: lambda: trainer.step(x)}, rounds=7)[name])
    if mesh.rank == 0:
        times = f"set-up {set_up:6.2f} s   step {step * 1e3:7.1f} ms"
        print(f"{name:18}{times}   {peak_mib() - before:6.0f} MiB", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1])
    else:
        print(hardware("cpu"), flush=True)
        os.environ["OMP_NUM_THREADS"] = "1"
        sys.exit(max(launch([sys.executable, __file__, name], 2) for name in STACKS))
