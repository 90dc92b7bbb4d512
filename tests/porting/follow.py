"""Trains ported models on the backend in use, and prints their losses as JSON.

python follow.py FOLDER NAME...
"""

import json
import sys
from pathlib import Path

import numpy as np

import polymp

STEPS, RATE = 5, 1e-3


def follow(folder, name):
    """Return the loss of each step and of an evaluation after them, and the engine that ran."""
    model = polymp.load_model(folder / name, check=True)
    batch = dict(np.load(folder / f"{name}.npz"))
    optimizer = polymp.AdamW(RATE, eps=1e-6, weight_decay=0.01)
    trainer = polymp.Trainer(model, lambda model, batch: model(**batch).loss, optimizer=optimizer)
    losses = [trainer.step(batch).loss for _ in range(STEPS)]
    return {"losses": [*losses, trainer.evaluate(batch).loss], "engine": trainer.plan()["engine"]}


if __name__ == "__main__":
    print(json.dumps({name: follow(Path(sys.argv[1]), name) for name in sys.argv[2:]}))
