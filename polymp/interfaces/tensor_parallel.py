"""The contracts of tensor parallelism."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Tensor

Placement: TypeAlias = int | Literal["whole", "partial"]
"""How the ranks of a group hold one logical tensor.

An integer is the dimension along which each rank holds an equal shard. With "whole" every rank
holds all of it, and with "partial" the tensor is the sum of what the ranks hold.
"""

LocalProduct: TypeAlias = Callable[[Tensor, "Tensor | None"], Tensor]
"""`product(x, bias)` is `x @ weight.T + bias` for this rank's shard of a layer's weight.

It communicates nothing. It applies the precision in force, FP8 included, and the weight's layout,
so multiply through it and not with `layer.weight`.
"""


@dataclass(frozen=True)
class Split:
    """How a parameter is sharded: each rank of `group` holds an equal part along `dim`."""

    group: Collectives
    dim: int
    size: int
    """The length of the unsharded parameter along `dim`."""
    padded_size: int
    """`size`, rounded up to a multiple of the group's size."""


class ParallelLinear(Protocol):
    """A linear layer whose weight is sharded over a group of ranks.

    `polymp.nn` owns the layers and their parameters. A backend supplies their computation, as
    `TensorParallel.column_linear` and `TensorParallel.row_linear`, which are given the layer.
    """

    weight: Tensor
    """This rank's shard."""
    bias: Tensor | None
    """Sharded in a column layer, and whole on every rank in a row layer."""
    splits: dict[str, Split]
    """By parameter name. A parameter that is missing here is whole on every rank."""
    group: Collectives
    sequence_parallel: bool
    """Whether each rank holds only its own positions between a row and a column layer."""


class TensorParallel(ABC):
    """The steps of parallel layers that involve other ranks.

    Every method is collective and differentiable, and is called only for a group of two or more
    ranks. `BaseBackend` brings an implementation over local shards; subclass
    `polymp.distributed.tensor_parallel.ShardedTensorParallel` to replace part of it.
    """

    @abstractmethod
    def redistribute(
        self,
        x: Tensor,
        group: Collectives,
        source: Placement,
        target: Placement,
        gradient: Placement,
    ) -> Tensor:
        """Convert `x` from the placement `source` to `target`. Dimensions are not negative.

        The result's gradient will arrive with the placement `gradient`. The backward pass must
        convert it to `source`, or to "whole" if `source` is "partial".
        """

    @abstractmethod
    def column_linear(
        self, layer: ParallelLinear, x: Tensor, source: Placement | None, product: LocalProduct
    ) -> Tensor:
        """Return this rank's output features of a layer that is sharded by output, with its bias.

        `x` has the placement `source`, and its gradient must be summed over the ranks. A `source`
        of None says that `x` is whole and that the caller sums its gradient, which lets several
        layers share one collective.
        """

    @abstractmethod
    def row_linear(
        self,
        layer: ParallelLinear,
        x: Tensor,
        target: Placement,
        product: LocalProduct,
        downcast: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Return the output of a layer that is sharded by input, with the placement `target`.

        `x` holds this rank's input features. The ranks' products are summed, and the bias is added
        once, after `downcast` has put it in the precision in force. Under sequence parallel, the
        bias's gradient must be summed over the ranks.
        """

    @abstractmethod
    def embedding(self, ids: Tensor, weight: Tensor, group: Collectives) -> Tensor:
        """Look up global `ids` in a table that is sharded by row. The result is "partial"."""

    @abstractmethod
    def cross_entropy(self, logits: Tensor, labels: Tensor, group: Collectives) -> Tensor:
        """Return each row's loss, "whole", from `[rows, classes]` logits sharded by class."""

    @abstractmethod
    def share_of(self, x: Tensor, whole: Tensor, dim: int, group: Collectives) -> Tensor:
        """Return the part of the constant `whole` that lines up with `x`, sharded along `dim`."""

    def placing_like(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that gives a gradient the placement of `weight`.

        Override it only if the framework's tensors carry a placement, as OneFlow's global ones do.
        """
        return lambda gradient: gradient
