"""The random streams of a rank."""

from __future__ import annotations

import numpy as np

from polymp.registry import backend

_WEIGHTS, _DATA_RANK, _SITE = range(3)


class RandomStreams:
    def __init__(self, seed: int, dp_rank: int) -> None:
        self.seed = seed
        self._dp_rank = dp_rank
        self._weights_drawn = self._sites = 0

    def next_weights(self) -> np.random.Generator:
        """A generator for one more initial tensor: the same on every backend and rank."""
        self._weights_drawn += 1
        return np.random.default_rng([self.seed, _WEIGHTS, self._weights_drawn])

    def derive(self, *key: int) -> int:
        """A seed for the framework that is the same on every rank, and independent for each key."""
        return int(np.random.default_rng([self.seed, *key]).integers(2**31))

    def next_site(self) -> int:
        """A seed for one more random operator in a compiled graph."""
        self._sites += 1
        return self.derive(_SITE, self._sites)

    def seed_framework(self) -> None:
        """Data rank 0 gets the seed itself, so it builds the native model of a plain script."""
        rank = self._dp_rank
        backend().runtime.seed(self.derive(_DATA_RANK, rank) if rank else self.seed)
