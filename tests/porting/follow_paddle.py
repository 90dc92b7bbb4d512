"""Holds ports to what paddle_reference.py recorded, and prints the largest gaps as JSON.

python follow_paddle.py FOLDER NAME...
"""

import json
import sys
from pathlib import Path

import numpy as np
from observations import DECAY, MOMENTUM, RATE, STEPS, objective, observed

import polymp
from polymp.porting.capture import comparing


def follow(folder, name):
    model, expected = (
        polymp.load_model(folder / name, check=True),
        dict(np.load(folder / f"{name}.npz")),
    )
    inputs, gaps = [x for key, x in expected.items() if key.startswith("input")], {}
    if polymp.backend().spec.tracer:
        found = observed(model, [polymp.tensor(x) for x in inputs])
        for kind, measure in ("value", comparing.value_gaps), ("gradient", comparing.gradient_gaps):
            for mode in (False, True):
                wanted = {key: x for key, x in expected.items() if key.startswith(f"{kind} {mode}")}
                gaps[kind] = max([gaps.get(kind, 0), *measure(found, wanted).values()])
    if "losses" in expected:
        optimizer = polymp.SGD(RATE, momentum=MOMENTUM, weight_decay=DECAY)
        trainer = polymp.Trainer(model, lambda model, x: objective(model(*x)), optimizer=optimizer)
        losses = [trainer.step(inputs).loss for _ in range(STEPS)] + [trainer.evaluate(inputs).loss]
        gaps["losses"] = np.abs(losses - expected["losses"]).max()
        gaps["learnt"] = abs(expected["losses"][0] - expected["losses"][STEPS - 1])
        gaps["engine"] = trainer.plan()["engine"]
    return gaps


if __name__ == "__main__":
    print(json.dumps({name: follow(Path(sys.argv[1]), name) for name in sys.argv[2:]}))
