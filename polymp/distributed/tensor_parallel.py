"""Tensor parallelism in which each rank holds a plain local shard and calls collectives."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar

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

_sent_as: ContextVar[str | None] = ContextVar("polymp_sent_as", default=None)


@contextlib.contextmanager
def sending_as(dtype: str | None) -> Iterator[None]:
    """Let what is redistributed meanwhile, and its gradient, be rounded to a half dtype on the way.

    That is for values that a product has just rounded so, or is about to.
    """
    token = _sent_as.set(dtype)
    try:
        yield
    finally:
        _sent_as.reset(token)


class ShardedTensorParallel(TensorParallel):
    """Implements `TensorParallel` for any backend, from collectives and a custom gradient."""

    def redistribute(
        self,
        x: Tensor,
        group: Collectives,
        source: Placement,
        target: Placement,
        gradient: Placement,
    ) -> Tensor:
        # Partial values are terms of a sum, and each term gets the whole sum's gradient.
        source_gradient = "whole" if source == "partial" else source
        convert = functools.partial(_convert_as, _sent_as.get(), group)
        return backend().autograd.custom_gradient(
            x,
            functools.partial(convert, source, target),
            functools.partial(convert, gradient, source_gradient),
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
        with sending_as(None):
            bias = sums_gradient_over_sequence_ranks(
                layer.bias, layer.group, layer.sequence_parallel
            )
        return y + downcast(bias)  # after the sum, so that it is added once

    def embedding(self, ids: Tensor, weight: Tensor, group: Collectives) -> Tensor:
        tensors, kernels = backend().tensors, backend().kernels
        rows, is_local = _local_indices(ids, weight.shape[0], group)
        mask = kernels.reshape(tensors.cast(is_local, tensors.dtype(weight)), [*ids.shape, 1])
        return kernels.embedding(rows, weight) * mask

    def cross_entropy(self, logits: Tensor, labels: Tensor, group: Collectives) -> Tensor:
        tensors, kernels = backend().tensors, backend().kernels
        largest = kernels.reduce("amax", backend().autograd.detach(logits), [1], True)
        shifted = logits - group.all_reduce(largest, "max")
        columns, is_local = _local_indices(kernels.reshape(labels, [-1, 1]), logits.shape[1], group)
        nothing = tensors.full([1, 1], 0, tensors.dtype(logits), tensors.device(logits))
        chosen = kernels.where(is_local, kernels.gather(shifted, 1, columns), nothing)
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
    """Change how the group holds `x`, from the placement `source` to `target`, differentiably.

    A placement is "whole" (every rank has all of it), "partial" (the ranks' values add up to it) or
    the dimension along which it is split, which may count from the end. `gradient` is the placement
    in which the result's gradient arrives, by default `target`.
    """
    if group.size == 1:
        return x
    gradient = target if gradient is None else gradient
    placements = [s % x.ndim if isinstance(s, int) else s for s in (source, target, gradient)]
    if isinstance(dim := placements[1], int) and x.shape[dim] % group.size:
        raise SetupError(
            f"Dimension {dim} of shape {tuple(x.shape)} cannot be split over {group.size} tensor "
            f"ranks. Under sequence parallel, use a length that is a multiple of {group.size}."
        )
    return backend().tensor_parallel.redistribute(x, group, *placements)


def sums_gradient_over_sequence_ranks(
    weight: Tensor, group: Collectives, sequence_parallel: bool
) -> Tensor:
    """Return a replicated weight, whose gradient is summed over the group under sequence parallel.

    Each rank then applies the weight to its own positions only, and so has a partial gradient.
    """
    return redistribute(weight, group, "whole", "whole", "partial") if sequence_parallel else weight


def _convert_as(
    dtype: str | None, group: Collectives, source: Placement, target: Placement, x: Tensor
) -> Tensor:
    if dtype is None or source == target:
        return _convert(group, source, target, x)
    tensors = backend().tensors
    return tensors.cast(_convert(group, source, target, tensors.cast(x, dtype)), tensors.dtype(x))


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


def _local_indices(indices: Tensor, count: int, group: Collectives) -> tuple[Tensor, Tensor]:
    """Return indices into this rank's `count` entries (0 for others'), and a mask of its own."""
    local = indices - group.rank * count
    is_local = (local >= 0) & (local < count)
    return local * backend().tensors.cast(is_local, "int64"), is_local
