"""Ports Paddle architectures, and records what Paddle itself does with each at another size.

python paddle_reference.py FOLDER NAME...     # a name that ends in "+" also takes five steps
"""

import sys
from pathlib import Path

import numpy as np
import paddle
from observations import DECAY, MOMENTUM, RATE, STEPS, objective, observed
from paddle_architectures import ARCHITECTURES, build

import polymp


def record(folder, name):
    model, inputs = build(name.rstrip("+")), ARCHITECTURES[name.rstrip("+")][1]
    for layer in model.sublayers() if name.endswith("+") else ():
        for key in {"p", "dropout", "drop_prob"} & vars(layer).keys():
            setattr(layer, key, 0.0)  # the two frameworks' own loops would draw other masks
    report = polymp.save_model(
        model, folder / name, [*map(paddle.to_tensor, inputs(False))], overwrite=True
    )
    other = [*map(paddle.to_tensor, inputs(True))]
    found = observed(model, other) | {f"input {at}": x.numpy() for at, x in enumerate(other)}
    if name.endswith("+"):
        optimizer = paddle.optimizer.Momentum(
            RATE, MOMENTUM, model.parameters(), weight_decay=DECAY
        )
        losses = []
        for _ in range(STEPS):
            losses.append(objective(model(*other)))
            losses[-1].backward()
            optimizer.step()
            optimizer.clear_grad()
        model.eval()
        found["losses"] = [each.item() for each in (*losses, objective(model(*other)))]
    np.savez(folder / f"{name}.npz", **found)
    return report


if __name__ == "__main__":
    for name in sys.argv[2:]:
        print(name, record(Path(sys.argv[1]), name), sep="\n", flush=True)
