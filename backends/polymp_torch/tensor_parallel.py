"""Tensor parallelism inside a compiled layer, where each collective is an opaque operator."""

from __future__ import annotations

import functools
from typing import Any

import torch

from polymp.distributed.tensor_parallel import ShardedTensorParallel
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.tensor_parallel import Placement
from polymp_torch.tracing import is_tracing

_groups: list[Collectives] = []
"""An operator takes no object, so it takes a position in this list."""


class TorchTensorParallel(ShardedTensorParallel):
    def redistribute(
        self,
        x: torch.Tensor,
        group: Collectives,
        source: Placement,
        target: Placement,
        gradient: Placement,
    ) -> torch.Tensor:
        return super().redistribute(x, _traceable(group), source, target, gradient)

    def cross_entropy(
        self, logits: torch.Tensor, labels: torch.Tensor, group: Collectives
    ) -> torch.Tensor:
        return super().cross_entropy(logits, labels, _traceable(group))


def _traceable(group: Any) -> Any:
    return _TracedGroup(group) if is_tracing() and not isinstance(group, _TracedGroup) else group


class _TracedGroup:
    """The collectives that tensor parallel uses. Compiled code calls the real group for each."""

    def __init__(self, group: Collectives) -> None:
        if group not in _groups:
            _groups.append(group)
        self.rank, self.size, self._number = group.rank, group.size, _groups.index(group)

    def all_reduce(self, tensor: torch.Tensor, op: str = "sum") -> torch.Tensor:
        return _operator()(tensor, self._number, op, 0)

    def all_gather(self, tensor: torch.Tensor, dim: int = 0) -> torch.Tensor:
        return _operator()(tensor, self._number, "all_gather", dim)

    def reduce_scatter(self, tensor: torch.Tensor, dim: int = 0) -> torch.Tensor:
        return _operator()(tensor, self._number, "reduce_scatter", dim)


@functools.cache
def _operator() -> Any:
    """Defined on first use, since a custom operator imports the compiler."""

    def run(tensor: torch.Tensor, number: int, kind: Any, dim: int) -> torch.Tensor:
        group = _groups[number]
        along = {"all_gather": group.all_gather, "reduce_scatter": group.reduce_scatter}
        result: Any = along[kind](tensor, dim) if kind in along else group.all_reduce(tensor, kind)
        return result.contiguous()

    def shape_only(tensor: torch.Tensor, number: int, kind: str, dim: int) -> torch.Tensor:
        shape, ranks = list(tensor.shape), _groups[number].size
        if kind in ("all_gather", "reduce_scatter"):
            shape[dim] = shape[dim] * ranks if kind == "all_gather" else shape[dim] // ranks
        return tensor.new_empty(shape)

    schema = "(Tensor tensor, int number, str kind, int dim) -> Tensor"
    operator = torch.library.custom_op("polymp::collective", run, mutates_args=(), schema=schema)
    operator.register_fake(shape_only)
    return operator
