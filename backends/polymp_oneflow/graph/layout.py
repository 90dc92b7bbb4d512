"""How the mesh maps onto OneFlow's global tensors."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import oneflow as flow

from polymp.distributed.mesh import Mesh
from polymp_oneflow import private


class Layout:
    """The mesh in OneFlow's terms: a placement for each pipeline stage, and SBP signatures.

    An SBP signature says, for each axis of a placement, whether a global tensor is split, broadcast
    or partial over it. The axes are the data ranks, then the tensor ranks, and one of size 1 is
    left out. A single process keeps its tensors local, which more models can work with.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.is_global = mesh.world_size > 1
        self._has_axis = mesh.dp_size > 1 or mesh.tp_size == 1, mesh.tp_size > 1
        sizes = np.compress(self._has_axis, (mesh.dp_size, mesh.tp_size))
        stages = np.arange(mesh.world_size).reshape(mesh.pp_size, *sizes).tolist()
        self.placements = [flow.placement(mesh.device.partition(":")[0], ranks) for ranks in stages]
        self.whole = self.sbp()
        self.by_rows = self.sbp(dp_dim=0)

    def sbp(self, dp_dim: int | None = None, tp_dim: int | None = None) -> list[flow.sbp.sbp]:
        """Return the SBP that splits these dimensions over data and tensor ranks; None is whole."""
        return [
            flow.sbp.broadcast if dim is None else flow.sbp.split(dim)
            for dim, present in zip((dp_dim, tp_dim), self._has_axis, strict=True)
            if present
        ]

    def spread(
        self, local: flow.Tensor, sbp: Sequence[flow.sbp.sbp], stage: int = -1
    ) -> flow.Tensor:
        """Build a global tensor on a stage, from the `local` part of each of the stage's ranks."""
        if not self.is_global:
            return local
        return local.to_global(self.placements[stage], sbp, check_meta=False)

    def everywhere(self, local: flow.Tensor) -> flow.Tensor:
        """Build a global tensor of which every rank of the run holds a whole copy."""
        ranks = flow.placement(self.placements[0].type, list(range(self.mesh.world_size)))
        return local.to_global(ranks, flow.sbp.broadcast, check_meta=False)

    def moved(self, value: Any, stage: int) -> Any:
        """Move a global tensor to a stage, and return any other value as it is."""
        if isinstance(value, flow.Tensor) and value.is_global:
            placement = self.placements[stage]
            return value if value.placement == placement else value.to_global(placement)
        return value

    def tracing(self, stage: int) -> AbstractContextManager[object]:
        """Return a context in which the tensors that a model creates are global, on this stage.

        OneFlow keeps the mode for as long as the returned object lives.
        """
        if not self.is_global:
            return nullcontext()
        return flow.utils.global_view.global_mode(True, self.placements[stage], self.whole)


def local_part(tensor: flow.Tensor, sbp: Sequence[flow.sbp.sbp] | None = None) -> flow.Tensor:
    """Return this rank's part of a tensor, in its present layout or under `sbp`.

    The part is empty on a rank outside the tensor's placement.
    """
    if not tensor.is_global:
        return tensor
    return (tensor if sbp is None else tensor.to_global(sbp=sbp)).to_local()


def assign_(target: flow.Tensor, source: flow.Tensor) -> None:
    """Write a global tensor into the memory that a compiled graph uses. Every rank calls it."""
    with flow.no_grad():
        if target.is_global:
            source = source.to_global(target.placement, target.sbp)
        if (local_target := local_part(target)).numel():
            private.assign(local_target, local_part(source).contiguous())
