"""Ports architectures, and records what plain PyTorch does with each at another size.

python port_and_train.py FOLDER NAME...
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from architectures import ARCHITECTURES

import polymp

STEPS, RATE = 5, 1e-3


def port_and_train(folder, name):
    torch.manual_seed(0)
    model, batch = ARCHITECTURES[name]()
    report = polymp.save_model(model.train(), folder / name, kwargs=batch(3, 10), overwrite=True)
    inputs, losses = batch(4, 17), []
    optimizer = torch.optim.AdamW(model.parameters(), RATE, eps=1e-6, weight_decay=0.01)
    for _ in range(STEPS):
        optimizer.zero_grad()
        losses.append(model(**inputs)["loss"])
        losses[-1].backward()
        optimizer.step()
    losses.append(model.eval()(**inputs)["loss"])
    arrays = {key: x.numpy() for key, x in inputs.items() if torch.is_tensor(x)}
    np.savez(folder / f"{name}.npz", **arrays)
    (folder / f"{name}.json").write_text(json.dumps([loss.item() for loss in losses]))
    return report


if __name__ == "__main__":
    for name in sys.argv[2:]:
        print(name, port_and_train(Path(sys.argv[1]), name), sep="\n")
