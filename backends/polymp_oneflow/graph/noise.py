"""Random numbers in a graph. Dropout's noise is a function of one of the graph's inputs.

A random operator's generator lives inside the compiled graph, where no checkpoint can reach it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np
import oneflow as flow

from polymp.distributed.mesh import Mesh
from polymp_oneflow.graph.job_editor import JobEditor
from polymp_oneflow.tensors import destination

_ROUNDS = 2
_SPREAD = 4096.0
_RECOMPUTED = "Sys-Checkpointing-Fake-Fw-Op_"


class TracedNoise:
    """Pseudo-random numbers that ordinary operators compute from `key`, an input of the graph.

    The key is one float64 in [0, 1), which is new for each micro-batch.
    """

    def __init__(self, key: flow.Tensor) -> None:
        self._key, self.is_used = key, False
        self._constants = np.random.default_rng(0)

    def like(self, x: flow.Tensor) -> flow.Tensor:
        """Return noise in the shape of `x`, uniform in [0, 1).

        It is a Weyl sequence over the positions, scrambled by the middle-square method.
        """
        self.is_used = True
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
def keyed_by(key: flow.Tensor) -> Iterator[TracedNoise]:
    """Make the dropout that is traced in this block draw its noise from `key`."""
    token = traced_noise.set(noise := TracedNoise(key))
    try:
        yield noise
    finally:
        traced_noise.reset(token)


def separate_seeds(editor: JobEditor, mesh: Mesh) -> None:
    """Give each of the model's own random operators a seed, since OneFlow gives them all one.

    The copy that recomputes an operator gets the seed of its original.
    """
    seeds: dict[str, int] = {}
    for name, operator in editor.operators.items():
        if "seed" in operator.user_conf.attr:
            original = name.removeprefix(_RECOMPUTED)
            if original not in seeds:
                seeds[original] = mesh.random.next_site()
            operator.user_conf.attr["seed"].at_int64 = seeds[original]


def _positions(x: flow.Tensor, dim: int) -> flow.Tensor:
    """Return the indices along `dim`, split as `x` is so that a rank computes only its noise."""
    shape = [size if at == dim else 1 for at, size in enumerate(x.shape)]
    if not x.is_global:
        return flow.arange(x.shape[dim], **destination(str(x.device))).double().reshape(shape)
    whole = [flow.sbp.broadcast] * len(x.sbp)
    positions = flow.arange(x.shape[dim], placement=x.placement, sbp=whole).double().reshape(shape)
    along = flow.sbp.split(dim)
    return positions.to_global(sbp=[s if s == along else flow.sbp.broadcast for s in x.sbp])
