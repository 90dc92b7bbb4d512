"""A training step of PP-LCNet on Paddle, against its port's on PyTorch.

POLYMP_PYTHON_PADDLE=... POLYMP_PYTHON_TORCH=... python benchmarks/ported_from_paddle.py

Paddle's environment needs paddleclas, as the tests install it. The two take turns, each with
SGD and all cores.
"""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import polymp
from timing import hardware, report, turn_about

ROWS, SIDE, PASSES, ROUNDS = 16, 224, 2, 5


def on_paddle(folder: Path, images: Any, labels: Any) -> Any:
    import paddle

    sys.path.append(str(Path(__file__).parents[1] / "tests" / "porting"))
    load = importlib.import_module("paddle_packages").load

    model = load("paddleclas.ppcls.arch.backbone.legendary_models.pp_lcnet:PPLCNet_x1_0")()
    if not folder.exists():
        polymp.save_model(model, folder, (images[:2, :, :64, :64],))
    optimizer = paddle.optimizer.Momentum(1e-3, 0.9, model.parameters())

    def step() -> None:
        paddle.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.clear_grad()

    return step


def on_torch(folder: Path, images: Any, labels: Any) -> Any:
    import torch

    def loss_fn(model: Any, batch: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])

    # Through a trainer, which applies the parameters' own rates and regularizers as Paddle does.
    model = polymp.load_model(folder)
    trainer = polymp.Trainer(model, loss_fn, optimizer=polymp.SGD(1e-3, momentum=0.9))
    return lambda: trainer.step((images, labels))


def main() -> None:
    if sys.argv[1:]:
        random = np.random.default_rng(0)
        batch = random.standard_normal((ROWS, 3, SIDE, SIDE)), random.integers(1000, size=ROWS)
        make = on_paddle if polymp.backend().name == "paddle" else on_torch
        step = make(Path(sys.argv[1]), *map(polymp.tensor, batch))
        print(json.dumps([hardware("cpu"), turn_about({"": step}, ROUNDS, warm_up=2)[""]]))
        return
    seconds: dict[str, list[float]] = {"paddle": [], "torch": []}
    with tempfile.TemporaryDirectory() as folder:
        for name in [*seconds] * PASSES:
            cores = str(len(os.sched_getaffinity(0)))
            environment = os.environ | {"POLYMP_BACKEND": name, "OMP_NUM_THREADS": cores}
            command = [os.environ[f"POLYMP_PYTHON_{name.upper()}"], __file__, f"{folder}/port"]
            printed = subprocess.check_output(command, env=environment, text=True)
            machine, times = json.loads(printed.splitlines()[-1])
            seconds[name] += times
            print(machine)
    named = {"the port on PyTorch": seconds["torch"], "the original on Paddle": seconds["paddle"]}
    report(f"PP-LCNet x1.0, {ROWS} x 3 x {SIDE} x {SIDE}", named)


if __name__ == "__main__":
    main()
