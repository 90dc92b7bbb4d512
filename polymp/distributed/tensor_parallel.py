"""Tensor parallelism on local shards, written over collectives."""

from __future__ import annotations

import functools
from collections.abc import Callable

from polymp.errors import SetupError
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.tensor_parallel import (
    LocalProduct,
    ParallelLinear,
    Placement,
    TensorParallel,
)
from polymp.interfaces.types import Tensor
from polymp.registry import backend


class ShardedTensorParallel(TensorParallel):
    def redistribute(
        self,
        x: Tensor,
        group: Collectives,
        source: Placement,
        target: Placement,
        gradient: Placement,
    ) -> Tensor:
        # Each term of a sum has the whole sum's gradient.
        back = "whole" if source == "partial" else source
        return backend().autograd.custom_gradient(
            x,
            functools.partial(_convert, group, source, target),
            functools.partial(_convert, group, gradient, back),
        )

    def column_linear(
        self, layer: ParallelLinear, x: Tensor, source: Placement | None, product: LocalProduct
    ) -> Tensor:
        if source is not None:
            x = redistribute(x, layer.group, source, "whole", gradient="partial")
        return product(x, layer.bias)

    def row_linear(
        self,
        layer: ParallelLinear,
        x: Tensor,
        target: Placement,
        product: LocalProduct,
        downcast: Callable[[Tensor], Tensor],
    ) -> Tensor:
        y = redistribute(product(x, None), layer.group, "partial", target)
        if layer.bias is None:
            return y
        # The bias comes after the sum, so that it is added once.
        return y + downcast(shared_by_positions(layer.bias, layer.group, layer.sequence_parallel))

    def embedding(self, ids: Tensor, weight: Tensor, group: Collectives) -> Tensor:
        tensors, kernels = backend().tensors, backend().kernels
        rows, is_own = _own_indices(ids, weight.shape[0], group)
        mask = kernels.reshape(tensors.cast(is_own, tensors.dtype(weight)), [*ids.shape, 1])
        return kernels.embedding(rows, weight) * mask

    def cross_entropy(self, logits: Tensor, labels: Tensor, group: Collectives) -> Tensor:
        tensors, kernels = backend().tensors, backend().kernels
        largest = kernels.reduce("amax", backend().autograd.detach(logits), [1], True)
        shifted = logits - group.all_reduce(largest, "max")
        columns, is_own = _own_indices(kernels.reshape(labels, [-1, 1]), logits.shape[1], group)
        nothing = tensors.full([1, 1], 0, tensors.dtype(logits), tensors.device(logits))
        chosen = kernels.where(is_own, kernels.gather(shifted, 1, columns), nothing)
        total = kernels.reduce("sum", kernels.elementwise("exp", shifted), [1], True)
        both = kernels.concat([total, chosen], 1)
        sums = self.redistribute(both, group, "partial", "whole", "whole")
        return kernels.elementwise("log", sums[:, 0]) - sums[:, 1]

    def share_of(self, x: Tensor, whole: Tensor, dim: int, group: Collectives) -> Tensor:
        return _convert(group, "whole", dim % whole.ndim, whole)


def redistribute(
    x: Tensor,
    group: Collectives,
    source: Placement,
    target: Placement,
    gradient: Placement | None = None,
) -> Tensor:
    """Change how the group holds `x`. Dimensions may count from the end."""
    if group.size == 1:
        return x
    gradient = target if gradient is None else gradient
    spreads = [s % x.ndim if isinstance(s, int) else s for s in (source, target, gradient)]
    if isinstance(dim := spreads[1], int) and x.shape[dim] % group.size:
        raise SetupError(
            f"Dimension {dim} of shape {tuple(x.shape)} cannot be split over {group.size} tensor "
            f"ranks. Under sequence parallel, use a length that is a multiple of {group.size}."
        )
    return backend().tensor_parallel.redistribute(x, group, *spreads)


def shared_by_positions(weight: Tensor, group: Collectives, sequence_parallel: bool) -> Tensor:
    """A whole weight that each rank applies to its own positions: its gradients are summed."""
    return redistribute(weight, group, "whole", "whole", "partial") if sequence_parallel else weight


def _convert(group: Collectives, source: Placement, target: Placement, x: Tensor) -> Tensor:
    if source == target:
        return x
    if isinstance(source, int):
        return group.all_gather(x, source)
    if not isinstance(target, int):
        return group.all_reduce(x)
    if source == "partial":
        return group.reduce_scatter(x, target)
    length = x.shape[target] // group.size
    return backend().tensors.clone(backend().kernels.narrow(x, target, group.rank * length, length))


def _own_indices(indices: Tensor, count: int, group: Collectives) -> tuple[Tensor, Tensor]:
    """Indices into this rank's `count` entries, with 0 for the others', and which are its own."""
    local = indices - group.rank * count
    is_own = (local >= 0) & (local < count)
    return local * backend().tensors.cast(is_own, "int64"), is_own
