"""Checkpoints of format version 2, which two PyTorch ranks wrote after three steps.

Both leave out the frozen first layer. `adamw` is of PyTorch's own AdamW under ZeRO 3, and
`rmsprop` of an optimizer that polymp has not got. The expected losses are a plain loop's.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import polymp
from polymp.conformance.samples import mse, native_layer, native_optimizer

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-v2"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


def resumed_losses(folder, name, **options):
    polymp.init()
    first, last = native_layer("Linear", 5, 4), native_layer("Linear", 4, 3)
    frozen = {key: np.float32(values) for key, values in EXPECTED["frozen"].items()}
    polymp.load_weights(first, frozen, source="torch")
    for parameter in first.parameters():
        polymp.backend().autograd.set_requires_grad(parameter, False)
    model = polymp.nn.Sequential(first, polymp.nn.Tanh(), last)
    optimizer = native_optimizer(name, last.parameters(), 0.05, **options)
    trainer = polymp.Trainer(model, mse, optimizer=optimizer, engine="eager")
    assert trainer.load(FIXTURE / folder).step == 3
    batch = {key: np.float32(rows) for key, rows in EXPECTED["batch"].items()}
    return [trainer.step(batch).loss for _ in range(3)]


def test_pytorchs_adamw_resumes_in_each_frameworks_own():
    losses = resumed_losses("adamw", "AdamW", weight_decay=0.1)
    assert losses == pytest.approx(EXPECTED["adamw"], rel=1e-5)


def test_another_optimizer_resumes_only_in_its_own_framework():
    if polymp.backend().name == "torch":
        assert resumed_losses("rmsprop", "RMSprop") == pytest.approx(EXPECTED["rmsprop"], rel=1e-5)
        return
    with pytest.raises(polymp.SetupError, match="resumes only with that optimizer on torch"):
        resumed_losses("rmsprop", "RMSprop")
