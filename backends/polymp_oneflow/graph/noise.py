"""Random numbers in a graph. Dropout's noise is a function of one of the graph's inputs.

A random operator's generator lives inside the compiled graph, where no checkpoint can reach it.
"""

from __future__ import annotations

import oneflow as flow

from polymp.distributed.mesh import Mesh
from polymp.numerics.keyed_dropout import KeyedDropout
from polymp_oneflow.graph.job_editor import JobEditor
from polymp_oneflow.tensors import destination

_RECOMPUTED = "Sys-Checkpointing-Fake-Fw-Op_"


class TracedDropout(KeyedDropout):
    """Keyed dropout while a graph is traced, where each call runs once and has the whole shape."""

    def _ticket(self) -> bytes:
        return b""

    def _generator_mark(self) -> object:
        return None

    def _split_axis(self, shape: tuple[int, ...], given: int | None, row_axis: int | None) -> None:
        return None

    def _placed(self, keys: flow.Tensor) -> flow.Tensor:
        return keys.to_global(destination("")["placement"]) if keys.is_global else keys

    def _along(
        self, vector: flow.Tensor, axis: int, ndim: int, like: flow.Tensor | None
    ) -> flow.Tensor:
        """Split the vector as `like` is, so that a rank computes only its own noise."""
        spread: flow.Tensor = super()._along(vector, axis, ndim, None)
        if like is None or not like.is_global or not like.ndim or len(vector) != like.shape[axis]:
            return spread
        along = flow.sbp.split(axis)
        return spread.to_global(sbp=[s if s == along else flow.sbp.broadcast for s in like.sbp])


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
