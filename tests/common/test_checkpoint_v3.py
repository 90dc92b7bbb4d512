"""A checkpoint of format version 3, with attachments and an `extra` that JSON cannot hold.

PyTorch wrote it after one step of a model of `write_chat_model`. Never regenerate the fixture.
"""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from chat_model import TEMPLATE

import polymp
from polymp import models

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-v3"


def test_it_opens_whole():
    polymp.init()
    model, expected = (
        models.load_llama(FIXTURE),
        json.loads((FIXTURE / "expected.json").read_text()),
    )
    assert json.loads(model.companions["tokenizer_config.json"])["chat_template"] == TEMPLATE
    trainer = polymp.Trainer(
        model, models.next_token_loss, optimizer=polymp.AdamW(0.01), engine="eager"
    )
    assert trainer.load(FIXTURE).extra == {"milestones": Counter([2, 5]), "shape": (1, 2)}
    batch = {"tokens": np.array([[4, 5, 6]]), "targets": np.array([[5, 6, 7]])}
    assert [trainer.step(batch).loss for _ in range(2)] == pytest.approx(expected, rel=1e-5)
