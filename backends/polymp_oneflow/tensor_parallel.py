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
    """A global tensor's last SBP axis is the tensor group's. Local ones take the core's way."""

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
        # The gradient of something that data ranks share is theirs to sum, once, at the end.
        follows_rows = all(each == flow.sbp.split(0) for each in others)
        back = [*others, _sbp("whole" if source == "partial" else source)]
        return x.to_global(sbp=[*others, _sbp(target)], grad_sbp=back if follows_rows else None)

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
        """Left to itself, a graph may split the gradient unevenly over both axes, and abort."""
        sbp = weight.sbp if weight.is_global else None
        return lambda gradient: gradient.to_global(sbp=sbp) if sbp else gradient

    def share_of(
        self, x: flow.Tensor, whole: flow.Tensor, dim: int, group: Collectives
    ) -> flow.Tensor:
        return whole if x.is_global else super().share_of(x, whole, dim, group)


def _sbp(spread: Placement) -> flow.sbp.sbp:
    if isinstance(spread, int):
        return flow.sbp.split(spread)
    return flow.sbp.broadcast if spread == "whole" else flow.sbp.partial_sum
