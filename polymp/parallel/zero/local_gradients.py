"""With one data rank there is nothing to sum, so gradients stay where autograd puts them."""

from __future__ import annotations

from collections.abc import Sequence

from polymp.arrays import nbytes, numel
from polymp.interfaces.types import Tensor
from polymp.parallel.zero.store import Piece, Store
from polymp.registry import backend


class LocalGradients(Store):
    shards_updates = lockstep = False

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters

    def begin(self, passes: int) -> None:
        self.end()

    def finish(self) -> list[Piece]:
        grad = backend().autograd.grad
        pieces = [
            Piece(each, _flat(each), _flat(gradient))
            for each in self._parameters
            if (gradient := grad(each)) is not None
        ]
        self.gradient_bytes = sum(nbytes(piece.gradient) for piece in pieces)
        return pieces

    def end(self) -> None:
        for parameter in self._parameters:
            backend().autograd.set_grad(parameter, None)

    def spans(self) -> dict[int, range]:
        return {id(each): range(numel(each)) for each in self._parameters}


def _flat(tensor: Tensor) -> Tensor:
    tensors = backend().tensors
    packed = tensor if tensors.is_contiguous(tensor) else tensors.clone(tensor)
    return tensors.view(packed, 0, [numel(packed)])
