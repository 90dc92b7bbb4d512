"""What `Trainer(same_dropout=True)` costs a step, on the backend that POLYMP_BACKEND names."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import polymp
from polymp import models, nn, ops
from timing import hardware, report, turn_about


def llama() -> tuple[Any, Any, dict[str, Any]]:
    config = models.LlamaConfig(
        1024, hidden_size=256, intermediate_size=704, num_hidden_layers=4, num_attention_heads=4,
        attention_dropout=0.1,
    )  # fmt: skip
    ids = np.random.default_rng(0).integers(0, 1024, (8, 129))
    batch = {"tokens": ids[:, :-1], "targets": ids[:, 1:]}
    return models.Llama(config), models.next_token_loss, batch


def convnet() -> tuple[Any, Any, dict[str, Any]]:
    """It drops every activation, which is as much as a model can."""
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, 32, 3, padding=1), nn.ReLU(), nn.Dropout(0.1))
        for inputs in (3, 32, 32)
    ]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    random = np.random.default_rng(0)
    batch = {"x": random.standard_normal((32, 3, 32, 32)), "y": random.integers(0, 10, 32)}
    return model, lambda net, rows: ops.cross_entropy(net(rows["x"]), rows["y"]), batch


def main() -> None:
    print(hardware(polymp.init().device.partition(":")[0]))
    for build in llama, convnet:
        steps = {}
        for name, is_same in ("own masks", False), ("same_dropout", True):
            model, loss_fn, batch = build()
            trainer = polymp.Trainer(model, loss_fn, engine="eager", same_dropout=is_same)
            steps[name] = functools.partial(trainer.step, batch)
        report(build.__name__, turn_about(steps, rounds=7, warm_up=1))


if __name__ == "__main__":
    main()
