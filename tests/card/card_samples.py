"""What the tests on the simulated card share."""

import numpy as np
from simulated_card import state

from polymp import models

CONFIG = models.LlamaConfig(31, 16, 16, 2, 2, 1, tie_word_embeddings=True)


def tokens(seed, rows=4, length=6):
    ids = np.random.default_rng(seed).integers(0, CONFIG.vocab_size, (rows, length + 1))
    targets = ids[:, 1:].copy()
    targets[0, : seed % length] = -100
    return {"tokens": ids[:, :-1], "targets": targets}


def reads_in(function, *args):
    """How often the host waits for a value from the card during a call."""
    before = state.reads
    function(*args)
    return state.reads - before
