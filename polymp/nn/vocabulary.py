"""An embedding and an output head that split a vocabulary of any size over the tensor ranks."""

from __future__ import annotations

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
from polymp.numerics.policy import downcast, upcast
from polymp.ops.products import checked_ids, without_gradient_at
from polymp.registry import backend

_IMPOSSIBLE = -1e30


class VocabParallelEmbedding(ParallelLayer):
    """Each rank holds a run of the rows. Under sequence parallel it returns its own positions."""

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
    """Gives this rank's run of the logits, for `ops.vocab_parallel_cross_entropy`.

    The last ranks' runs may end in padding, whose logits are too low to count. With
    `gather_output`, every rank gets exactly `vocab_size` logits.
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

    def forward(self, x: Tensor) -> Tensor:
        logits, split = self._linear(self.prepare(x), self.weight, None), self.splits["weight"]
        if self.group.size == 1:
            return logits
        current_mesh().random.select(split=False)
        if self.gather_output:
            return ops.narrow(redistribute(logits, self.group, -1, "whole"), -1, 0, split.size)
        if split.size == split.padded_size:
            return logits
        mask = ops.astype(ops.arange(split.padded_size) >= split.size, "float32") * _IMPOSSIBLE
        return upcast(logits) + backend().tensor_parallel.share_of(logits, mask, -1, self.group)


def _vocabulary_split(size: int, group: Collectives) -> Split:
    check_integer("The vocabulary size", size)
    return Split(group, 0, size, size + -size % group.size)
