"""Fine-tunes a ported text recognizer with the CTC loss, on any backend.

python fine_tune_recognizer.py PORT LINES.npz OUT

LINES.npz has `images` as the recognizer takes them, `labels` as `[lines, longest]` classes of its
dictionary, where 0 is the blank, and the `lengths` of those labels.
"""

import sys

import numpy as np

import polymp
from polymp import ops

STEPS, BATCH = 20, 4
port, lines, out = sys.argv[1:]
model, data = polymp.load_model(port), dict(np.load(lines))


def loss_fn(model, batch):
    # An exported recognizer ends in a softmax, and has [lines, frames, classes].
    scores = ops.transpose(ops.log(model(batch["images"]) + 1e-12), 0, 1)
    frames = ops.full([scores.shape[1]], scores.shape[0], "int64")
    return ops.ctc_loss(scores, batch["labels"], frames, batch["lengths"])


trainer = polymp.Trainer(model.train(), loss_fn, optimizer=polymp.AdamW(1e-4), max_grad_norm=1.0)
for step in range(STEPS):
    rows = np.arange(step * BATCH, (step + 1) * BATCH) % len(data["images"])
    result = trainer.step({name: values[rows] for name, values in data.items()})
    print(f"step {step + 1} loss {result.loss:.4f}")
polymp.save_model(trainer.whole_model(), out)
