"""How the mesh maps onto OneFlow's global tensors."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import oneflow as flow

from polymp.parallel.mesh import Mesh


class Layout:
    """A single process keeps its tensors local, which more models can work with."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.is_global = mesh.world_size > 1
        self.placement = flow.placement(mesh.device.partition(":")[0], list(range(mesh.world_size)))
        self.whole = [flow.sbp.broadcast]
        self.by_rows = [flow.sbp.split(0)]

    def spread(self, local: flow.Tensor, sbp: list[flow.sbp.sbp]) -> flow.Tensor:
        """The global tensor of which `local` is this rank's part."""
        return local.to_global(self.placement, sbp, check_meta=False) if self.is_global else local

    def collect(self, tensor: flow.Tensor) -> flow.Tensor:
        """All of a tensor, on this rank."""
        return (
            tensor.to_global(self.placement, self.whole).to_local() if tensor.is_global else tensor
        )

    def tracing(self) -> AbstractContextManager[object]:
        """Makes the tensors that a model creates global. It lasts as long as the object does."""
        if not self.is_global:
            return nullcontext()
        return flow.utils.global_view.global_mode(True, self.placement, self.whole)
