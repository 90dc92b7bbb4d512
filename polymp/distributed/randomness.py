"""The random streams of a rank."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from polymp.interfaces.types import Shape
from polymp.registry import backend

_WEIGHTS, _DATA_RANK, _SHARD, _SITE, _STAGE, _RESUMED = 0, 1, 2, 3, 4, 6

Snapshot: TypeAlias = tuple[bool, object, object]
"""Which stream is selected, the state of the other one, and the state of the selected one."""


class RandomStreams:
    """A rank's random numbers: one stream for initial weights, and two for dropout.

    The two take turns as the state of the framework's own generator.

    Tensor ranks must drop the same elements of an activation that all of them hold, and different
    ones of an activation that they have split. Parallel layers `select` the stream for what they
    return, so that the framework's own dropout layers are right too.
    """

    def __init__(self, seed: int, dp_rank: int, rank: int) -> None:
        self.seed = int(seed)
        self._dp_rank, self._rank = dp_rank, rank
        self._weights_drawn = self._sites = self._fresh_start = 0
        self.drops = True
        """False while a recording has turned dropout off."""
        self.keyed: Any = None
        """The `KeyedDropout` that draws in place of the two streams, if one does."""
        self.split: tuple[Shape, int] | None = None
        """For that one: the shape of the last activation, and the axis that tensor ranks split."""
        self._drawing = True
        self.is_split = False
        """Whether the framework is drawing from the stream for split activations."""
        self._in_place_of_snapshots: Callable[[], None] | None = None
        self._other_state: object = None

    def next_weights(self) -> np.random.Generator | None:
        """A generator for one more initial tensor: the same on every backend and rank."""
        if not self._drawing:
            return None
        self._weights_drawn += 1
        return np.random.default_rng([self.seed, _WEIGHTS, self._weights_drawn])

    @contextlib.contextmanager
    def without_initial_weights(self) -> Iterator[None]:
        """Layers made meanwhile start from zeros, for weights that are about to be replaced."""
        before, self._drawing = self._drawing, False
        try:
            yield
        finally:
            self._drawing = before

    def next_site(self) -> int:
        """A seed for one more random operator in a compiled graph."""
        self._sites += 1
        return self._derive(_SITE, self._sites)

    def seed_framework(self) -> None:
        """Data rank 0 gets the seed itself, so it builds the native model of a plain script."""
        rank = self._dp_rank
        backend().runtime.seed(self._derive(_DATA_RANK, rank) if rank else self.seed)

    def select(self, split: bool, shape: Shape = (), axis: int = -1) -> None:
        """Make the framework draw for split activations, or for ones that tensor ranks share.

        `shape` is that of this rank's part of a split one, which is cut along `axis`.
        """
        if self.keyed:
            self.split = (tuple(shape), axis % len(shape)) if split else None
            return
        runtime = backend().runtime
        if split == self.is_split or runtime.is_tracing():  # a graph seeds each operator
            return
        leaving = runtime.random_state()
        with runtime.keeping_host_generator():  # tensor ranks must shuffle and skip layers alike
            if self._other_state is None:
                runtime.seed(self._derive(_SHARD, self._rank, self._fresh_start))
            else:
                runtime.set_random_state(self._other_state)
        self.is_split, self._other_state = split, leaving

    def seed_stage(self, stage: int) -> None:
        """Keep pipeline stages from drawing the same masks."""
        if stage:
            backend().runtime.seed(self._derive(_STAGE, stage, self._dp_rank))

    def seed_afresh(self, step: int, stage: int, saved: bytes) -> None:
        """Reseed a run that resumes under another layout, so that it draws no mask twice.

        It takes only the seed from `saved`, which is any rank's `dumps`.
        """
        self.is_split, self._other_state = False, None
        self._fresh_start, self.seed = step, json.loads(saved)[0]
        backend().runtime.seed(self._derive(_RESUMED, step, stage, self._dp_rank))

    def dumps(self) -> bytes:
        is_split, *states = self.snapshot()
        encoded = [None if s is None else backend().runtime.encode_random_state(s) for s in states]
        counters = self.seed, self._sites, 0, self._fresh_start  # the third is unused
        return json.dumps([*counters, is_split, *encoded]).encode()

    def loads(self, text: bytes) -> None:
        *counters, is_split, other, own = json.loads(text)
        self.seed, self._sites, _, self._fresh_start = counters
        decode = backend().runtime.decode_random_state
        self._restore((is_split, None if other is None else decode(other), decode(own)))

    def snapshot(self) -> Snapshot:
        state = (self._in_place_of_snapshots or backend().runtime.random_state)()
        return self.is_split, self._other_state, state

    def snapshot_of_both(self) -> Snapshot:
        """A snapshot after seeding the second stream, so that a draw from it can be noticed."""
        self.select(not self.is_split)
        self.select(not self.is_split)
        return self.snapshot()

    def streams_drawn_since(self, snapshot: Snapshot) -> set[bool]:
        """The streams that have moved, each as the `split` that selects it."""
        encode = backend().runtime.encode_random_state
        before, now = (
            {split: encode(own), not split: None if other is None else encode(other)}
            for split, other, own in (snapshot, self.snapshot())
        )
        return {split for split in now if now[split] != before[split]}

    @contextlib.contextmanager
    def rewound(self, snapshot: Snapshot) -> Iterator[None]:
        """Draw again what was drawn after a snapshot, and then go on as before."""
        if self._in_place_of_snapshots:
            yield
            return
        now = self.snapshot()
        self._restore(snapshot)
        try:
            yield
        finally:
            self._restore(now)

    @contextlib.contextmanager
    def without_snapshots(self, instead: Callable[[], None]) -> Iterator[None]:
        """Leave the generator's state alone, as a CUDA capture demands.

        Meanwhile `snapshot` only calls `instead`, and `rewound` does nothing.
        """
        self._in_place_of_snapshots = instead
        try:
            yield
        finally:
            self._in_place_of_snapshots = None

    def _restore(self, snapshot: Snapshot) -> None:
        self.is_split, self._other_state, state = snapshot
        backend().runtime.set_random_state(state)

    def _derive(self, *key: int) -> int:
        return int(np.random.default_rng([self.seed, *key]).integers(2**31))
