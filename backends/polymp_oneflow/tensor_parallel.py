"""Tensor parallelism on global tensors, where a collective is a change of SBP."""

from __future__ import annotations

from collections.abc import Callable

import oneflow as flow

from polymp.distributed.mesh import current_mesh
from polymp.distributed.tensor_parallel import ShardedTensorParallel
from polymp.errors import SetupError
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.tensor_parallel import Placement
from polymp_oneflow import private


class OneFlowTensorParallel(ShardedTensorParallel):
    """Tensor parallelism for global tensors, whose last SBP axis is the tensor-parallel group.

    SBP (split, broadcast, partial sum) is OneFlow's name for a placement. Local tensors, as in the
    eager engine, use the core's implementation.
    """

    def redistribute(
        self,
        x: flow.Tensor,
        group: Collectives,
        source: Placement,
        target: Placement,
        gradient: Placement,
    ) -> flow.Tensor:
        if not x.is_global:
            return super().redistribute(x, group, source, target, gradient)
        if group is not current_mesh().tp_group:
            raise SetupError("On global tensors, a parallel layer's group must be the mesh's.")
        others = list(x.sbp[:-1])
        # Pin the gradient's SBP only for a tensor that the data ranks split by row. For one that
        # they share, the graph sums the gradient over them once, at the end.
        is_split_by_row = all(each == flow.sbp.split(0) for each in others)
        back = [*others, _sbp("whole" if source == "partial" else source)]
        return x.to_global(sbp=[*others, _sbp(target)], grad_sbp=back if is_split_by_row else None)

    def embedding(self, ids: flow.Tensor, weight: flow.Tensor, group: Collectives) -> flow.Tensor:
        if not weight.is_global:
            return super().embedding(ids, weight, group)
        return private.gather_rows(weight, ids)

    def cross_entropy(
        self, logits: flow.Tensor, labels: flow.Tensor, group: Collectives
    ) -> flow.Tensor:
        if not logits.is_global:
            return super().cross_entropy(logits, labels, group)
        return flow.nn.functional.sparse_softmax_cross_entropy(labels, logits)

    def placing_like(self, weight: flow.Tensor) -> Callable[[flow.Tensor], flow.Tensor]:
        """Pin the gradient's SBP, or a graph may split it unevenly over both axes and abort."""
        sbp = weight.sbp if weight.is_global else None
        return lambda gradient: gradient.to_global(sbp=sbp) if sbp else gradient

    def share_of(
        self, x: flow.Tensor, whole: flow.Tensor, dim: int, group: Collectives
    ) -> flow.Tensor:
        return whole if x.is_global else super().share_of(x, whole, dim, group)


def _sbp(placement: Placement) -> flow.sbp.sbp:
    if isinstance(placement, int):
        return flow.sbp.split(placement)
    return flow.sbp.broadcast if placement == "whole" else flow.sbp.partial_sum
