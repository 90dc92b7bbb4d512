"""An embedding and an output head that split a vocabulary of any size over the tensor ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from polymp import ops
from polymp.distributed.mesh import current_mesh
from polymp.distributed.tensor_parallel import redistribute
from polymp.errors import SetupError, check_integer
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.tensor_parallel import Split
from polymp.interfaces.types import Tensor
from polymp.nn import initial
from polymp.nn.parallel import ParallelLayer
from polymp.numerics.policy import downcast
from polymp.ops.head_loss import head_loss
from polymp.ops.indexing import checked_index
from polymp.ops.parallel import without_padding
from polymp.ops.products import checked_ids, without_gradient_at
from polymp.registry import backend

IGNORED = -100
_wanted_loss: ContextVar[tuple[object, Tensor | None]] = ContextVar(
    "polymp_head_labels", default=(None, None)
)


class VocabParallelEmbedding(ParallelLayer):
    """An embedding whose rows are split over the tensor ranks, for a vocabulary of any size.

    Every rank takes all the ids and gets the whole result, or under sequence parallel its own
    positions of it. The arguments are those of `Embedding` and `ColumnParallelLinear`.

    Raises:
        SetupError: A size is not positive, or an id is out of range.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        init_std: float = 1.0,
        sequence_parallel: bool | None = None,
        group: Collectives | None = None,
        dtype: Any = None,
        device: str | None = None,
    ) -> None:
        super().__init__(sequence_parallel, group)
        self.padding_idx = padding_idx
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        split = self.splits["weight"] = _vocabulary_split(num_embeddings, self.group)
        self.weight = initial.embedding(
            num_embeddings, embedding_dim, padding_idx, init_std, dtype, device, split
        )

    def forward(self, ids: Tensor) -> Tensor:
        if self.group.size == 1:
            return ops.embedding(ids, self.weight, self.padding_idx)
        ids = checked_ids(ids, self.num_embeddings)
        rows = backend().tensor_parallel.embedding(ids, self.weight, self.group)
        if self.padding_idx is not None:
            rows = without_gradient_at(rows, ids == self.padding_idx % self.num_embeddings)
        return self._reduced(downcast(rows))


class VocabParallelHead(ParallelLayer):
    """A language model's output layer, whose classes are split over the tensor ranks.

    It returns this rank's shard of the logits, for `ops.vocab_parallel_cross_entropy`. The last
    ranks' shards may end in padding, whose logits are too low to count.

    Args:
        in_features: The width of the input.
        vocab_size: The number of classes, which the ranks need not divide.
        tied_to: An embedding whose weight the head shares.
        gather_output: Give every rank exactly `vocab_size` logits instead.
        sequence_parallel: As for `ColumnParallelLinear`, and so are `group`, `dtype` and `device`.

    Raises:
        SetupError: A size is not positive, or `tied_to` has another shape.
    """

    def __init__(
        self,
        in_features: int,
        vocab_size: int,
        *,
        tied_to: VocabParallelEmbedding | None = None,
        gather_output: bool = False,
        sequence_parallel: bool | None = None,
        group: Collectives | None = None,
        dtype: Any = None,
        device: str | None = None,
    ) -> None:
        super().__init__(sequence_parallel, group if tied_to is None else tied_to.group)
        check_integer("in_features", in_features)
        self.gather_output = gather_output
        self.splits["weight"] = _vocabulary_split(vocab_size, self.group)
        if tied_to is None:
            self._create(in_features, vocab_size, False, dtype, device)
            return
        theirs = tied_to.num_embeddings, tied_to.embedding_dim
        if theirs != (vocab_size, in_features):
            raise SetupError(
                f"A head of {vocab_size} x {in_features} cannot be tied to a table of {theirs}."
            )
        self.in_features, self.out_features = in_features, vocab_size
        self.weight, self.bias = tied_to.weight, None

    def forward(self, x: Tensor, keep: Tensor | None = None) -> Tensor:
        """`keep` has `[batch, count]` places in the rows of `x`; only those then get logits."""
        split, (head, labels) = self.splits["weight"], _wanted_loss.get()
        x = self.prepare(x, rounds=True)
        if keep is not None:
            places = ops.unsqueeze(checked_index(keep, x.shape[1]), 2)
            x = ops.gather(x, 1, ops.expand(places, (*keep.shape, x.shape[2])))
        if head is self and labels is not None:
            return head_loss(x, self.weight, labels, IGNORED, "mean", split.size, self.group)
        logits = self._linear(x, self.weight, None)
        if self.group.size == 1:
            return logits
        current_mesh().random.select(split=False)
        if self.gather_output:
            return ops.narrow(redistribute(logits, self.group, -1, "whole"), -1, 0, split.size)
        return without_padding(logits, split.size, split.padded_size, self.group)


@contextlib.contextmanager
def returning_loss(head: VocabParallelHead, labels: Tensor) -> Iterator[None]:
    """Make the head return its mean cross-entropy in place of its logits, in this thread only."""
    token = _wanted_loss.set((head, labels))
    try:
        yield
    finally:
        _wanted_loss.reset(token)


def _vocabulary_split(size: int, group: Collectives) -> Split:
    check_integer("The vocabulary size", size)
    return Split(group, 0, size, size + -size % group.size)
