"""Dropout noise as a function of a graph's input.

A random operator's generator lives inside the compiled graph, where no checkpoint can reach it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np
import oneflow as flow

from polymp_oneflow.tensors import destination

_ROUNDS = 2
_SPREAD = 4096.0


class TracedNoise:
    def __init__(self, key: flow.Tensor) -> None:
        """`key` is one float64 in [0, 1), new for each pass."""
        self._key = key
        self._constants = np.random.default_rng(0)

    def like(self, x: flow.Tensor) -> flow.Tensor:
        """Uniform in [0, 1): a Weyl sequence over the positions, scrambled by middle squares."""
        key = self._key.to_global(x.placement) if x.is_global else self._key
        noise = key = key.reshape([1] * max(x.ndim, 1))
        for dim in range(x.ndim):
            noise = noise + _positions(x, dim) * float(self._constants.random())
        for _ in range(_ROUNDS):
            start = (key + float(self._constants.random())) * _SPREAD
            noise = ((noise - noise.floor()) * _SPREAD + start).square()
        return (noise - noise.floor()).reshape(x.shape)


traced_noise: ContextVar[TracedNoise | None] = ContextVar("polymp_noise", default=None)


@contextlib.contextmanager
def keyed_by(key: flow.Tensor) -> Iterator[None]:
    token = traced_noise.set(TracedNoise(key))
    try:
        yield
    finally:
        traced_noise.reset(token)


def _positions(x: flow.Tensor, dim: int) -> flow.Tensor:
    """Split as `x` is, so that each rank computes only its own noise."""
    shape = [size if at == dim else 1 for at, size in enumerate(x.shape)]
    if not x.is_global:
        return flow.arange(x.shape[dim], **destination(str(x.device))).double().reshape(shape)
    whole = [flow.sbp.broadcast] * len(x.sbp)
    positions = flow.arange(x.shape[dim], placement=x.placement, sbp=whole).double().reshape(shape)
    along = flow.sbp.split(dim)
    return positions.to_global(sbp=[s if s == along else flow.sbp.broadcast for s in x.sbp])
