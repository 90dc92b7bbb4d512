"""Draws docs/curves.svg: one `polymp train` run on each backend, each under another layout.

python benchmarks/curves.py       # needs matplotlib, and POLYMP_PYTHON_* as for `polymp compare`
"""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from matplotlib import pyplot

from polymp import registry
from polymp.data.text import default_text
from polymp.launch.interpreters import python_for

RUNS = {
    "PyTorch, 1 rank": ("torch", "", "-"),
    "Paddle, 2 ranks, ZeRO 3": ("paddle", "--nproc 2 --zero 3", "--"),
    "OneFlow graph, tensor parallel 2": ("oneflow", "--tp 2", ":"),
}
STEPS = 100
PICTURE = Path(__file__).parents[1] / "docs" / "curves.svg"


def losses(backend: str, flags: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text.txt").write_text(default_text(), "utf-8")
        command = f"-m polymp train --data text.txt --log log --steps {STEPS} {flags}".split()
        python, environment = python_for(registry.specs()[backend]), {"POLYMP_BACKEND": backend}
        subprocess.run([python, *command], cwd=folder, env=os.environ | environment, check=True)
        lines = map(json.loads, Path(folder, "log").read_text().splitlines())
        return [line["loss"] for line in lines if "loss" in line]


def main() -> None:
    pyplot.rc("svg", fonttype="none")
    pyplot.rc("axes.spines", top=False, right=False)
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 2.8), layout="constrained")
    curves, steps = [losses(*run[:2]) for run in RUNS.values()], range(1, STEPS + 1)
    for number, (label, (*_, dashes)) in enumerate(RUNS.items()):
        style = {"color": f"C{number}", "linestyle": dashes, "linewidth": 3 - 0.7 * number}
        left.plot(steps, curves[number], label=label, **style)
        gaps = np.abs(np.subtract(curves[number], curves[0]))
        print(f"{label}: at most {gaps.max():.1e} from the first")
        if number:
            right.plot(steps, gaps * 1e6, color=f"C{number}", linewidth=1)
    left.set(title="Training loss", xlabel="step")
    left.legend(frameon=False)
    right.set(title="Difference from PyTorch, in millionths", xlabel="step", ylim=(0, None))
    figure.savefig(PICTURE, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))


if __name__ == "__main__":
    main()
