"""With one data rank there is nothing to sum, so gradients stay where autograd puts them."""

from __future__ import annotations

from collections.abc import Sequence

from polymp.arrays import nbytes, numel
from polymp.interfaces.types import Tensor
from polymp.parallel.zero.store import Piece, Store, whole_pieces
from polymp.registry import backend


class LocalGradients(Store):
    shards_updates = lockstep = False

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters

    def begin(self, passes: int) -> None:
        self.end()

    def finish(self) -> list[Piece]:
        pieces = whole_pieces(self._parameters)
        self.gradient_bytes = sum(nbytes(piece.gradient) for piece in pieces)
        return pieces

    def end(self) -> None:
        for parameter in self._parameters:
            backend().autograd.set_grad(parameter, None)

    def spans(self) -> dict[int, range]:
        return {id(each): range(numel(each)) for each in self._parameters}
