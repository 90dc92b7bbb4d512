"""With one data rank there is nothing to sum, so gradients stay where autograd puts them."""

from __future__ import annotations

from collections.abc import Sequence

from polymp.interfaces.types import Tensor
from polymp.native.arrays import nbytes, numel
from polymp.parallel.zero.stage import ParameterShard, ZeroStage, whole_shards
from polymp.registry import backend


class LocalGradients(ZeroStage):
    shards_updates = communicates_each_pass = False

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters

    def begin(self, passes: int) -> None:
        self.end()

    def finish(self) -> list[ParameterShard]:
        shards = whole_shards(self._parameters)
        self.gradient_bytes = sum(nbytes(each.gradient) for each in shards)
        return shards

    def end(self) -> None:
        for parameter in self._parameters:
            backend().autograd.set_grad(parameter, None)

    def spans(self) -> dict[int, range]:
        return {id(each): range(numel(each)) for each in self._parameters}
