"""What the three scripts here share. Each records many variants of its models in one process.

    python on_paddle.py FOLDER convnet convnet+dropout transformer+gelu ...

PyTorch's script must run first, since it leaves the starting weights in the folder.
"""

import sys
from pathlib import Path

import numpy as np

import polymp

STEPS = 6
VOCABULARY, WIDTH, HEADS, LENGTH = 40, 16, 2, 7


def images(step):
    random = np.random.default_rng(step)
    return random.standard_normal((6, 3, 8, 8), "float32") + 0.3, random.integers(0, 5, 6)


def tokens(step):
    ids = np.random.default_rng(step).integers(0, VOCABULARY, (4, LENGTH + 1))
    labels = ids[:, 1:].copy()
    labels[::2, -3:] = -100
    return ids[:, :-1].copy(), labels


def main(builders, to_tensor):
    """Each builder takes the options and the weights' file, and gives (model, loss, update)."""
    folder = Path(sys.argv[1])
    for variant in sys.argv[2:]:
        name, *options = variant.split("+")
        model, loss_of, update = builders[name](options, folder / f"{name}.safetensors")
        path = folder / f"{polymp.backend().name}-{variant}.jsonl"
        with polymp.record(model, path, dropout="dropout" in options) as recording:
            for step in range(STEPS):
                x, y = map(to_tensor, (images if name == "convnet" else tokens)(step))
                loss = loss_of(model(x), y)
                loss.backward()
                recording.step(loss, (x, y))
                update()
            with polymp.backend().autograd.no_grad():
                model.eval()
                model(x)
