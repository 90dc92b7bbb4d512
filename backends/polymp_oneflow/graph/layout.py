"""How the mesh maps onto OneFlow's global tensors."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import oneflow as flow

from polymp.parallel.mesh import Mesh


class Layout:
    """The axes are the data ranks, then the tensor ranks; one of size 1 is left out.

    A single process keeps its tensors local, which more models can work with.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.is_global = mesh.world_size > 1
        self._has_axis = mesh.dp_size > 1 or mesh.tp_size == 1, mesh.tp_size > 1
        sizes = np.compress(self._has_axis, (mesh.dp_size, mesh.tp_size))
        ranks = np.arange(mesh.world_size).reshape(sizes)
        self.placement = flow.placement(mesh.device.partition(":")[0], ranks.tolist())
        self.whole = self.sbp()
        self.by_rows = self.sbp(dp_dim=0)

    def sbp(self, dp_dim: int | None = None, tp_dim: int | None = None) -> list[flow.sbp.sbp]:
        """Split along these dimensions; None means whole."""
        return [
            flow.sbp.broadcast if dim is None else flow.sbp.split(dim)
            for dim, present in zip((dp_dim, tp_dim), self._has_axis, strict=True)
            if present
        ]

    def spread(self, local: flow.Tensor, sbp: Sequence[flow.sbp.sbp]) -> flow.Tensor:
        """The global tensor of which `local` is this rank's part."""
        return local.to_global(self.placement, sbp, check_meta=False) if self.is_global else local

    def collect(self, tensor: flow.Tensor) -> flow.Tensor:
        """All of a tensor, on this rank."""
        if not tensor.is_global:
            return tensor
        return tensor.to_global(self.placement, self.whole).to_local()

    def tracing(self) -> AbstractContextManager[object]:
        """Makes the tensors that a model creates global. It lasts as long as the object does."""
        if not self.is_global:
            return nullcontext()
        return flow.utils.global_view.global_mode(True, self.placement, self.whole)
