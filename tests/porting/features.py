"""Trains a ported language model under Trainer's features, and prints the losses as JSON.

    polymp launch --nproc 2 features.py FOLDER NAME FEATURE...

Every layout trains on the whole batch that plain PyTorch did.
"""

import json
import sys
from pathlib import Path

import numpy as np

import polymp

STEPS, RATE = 3, 1e-3
PLAN = {
    "[qkv]_proj": "column",
    "o_proj": "row",
    "gate_proj": "column",
    "up_proj": "column",
    "down_proj": "row",
}
FEATURES = {
    "zero 3 with recomputation": {"zero": 3, "recompute": ["layers.?"]},
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16"},
    "fp8": {"precision": "fp8"},
    "tensor parallel": {},
    "resumed": {"zero": 1},
}


def counted_labels(batch):
    return int((batch["labels"][:, 1:] != -100).sum())


def train(folder, name, feature):
    mesh = polymp.init(tp=2 if feature == "tensor parallel" else 1)
    whole = np.load(folder / f"{name}.npz")
    batch = {key: np.array_split(x, mesh.dp_size)[mesh.dp_rank] for key, x in whole.items()}

    def new_trainer():
        model = polymp.load_model(folder / name)
        return polymp.Trainer(
            polymp.parallelize(model, PLAN) if mesh.tp_size > 1 else model,
            lambda model, batch: model(**batch).loss,
            optimizer=polymp.AdamW(RATE, eps=1e-6),
            count_fn=counted_labels,
            **FEATURES[feature],
        )

    trainer = new_trainer()
    losses = [trainer.step(batch).loss]
    if feature == "resumed":
        checkpoint = folder / f"checkpoint on {polymp.backend().name}"
        trainer.save(checkpoint)
        trainer = new_trainer()
        trainer.load(checkpoint)
    losses += [trainer.step(batch).loss for _ in range(STEPS - 1)]
    return {"losses": losses, "plan": trainer.plan()}


if __name__ == "__main__":
    results = {each: train(Path(sys.argv[1]), sys.argv[2], each) for each in sys.argv[3:]}
    if polymp.current_mesh().rank == 0:
        print(json.dumps(results))
