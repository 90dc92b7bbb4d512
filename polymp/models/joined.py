"""Several linear layers with one input as a single product, which saves calls for each token."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from polymp import Tensor, backend, nn, ops


class JoinedLinears:
    """It takes the layers' weights away from them, and has no gradient."""

    def __init__(self, layers: Sequence[nn.ColumnParallelLinear]) -> None:
        tensors, kernels = backend().tensors, backend().kernels
        self._sizes = [layer.weight.shape[0] for layer in layers]
        self._starts = [0, *itertools.accumulate(self._sizes[:-1])]
        biases = [ops.detach(layer.bias) for layer in layers if layer.bias is not None]
        self._bias = kernels.concat(biases, 0) if biases else None
        self._weight = kernels.concat([ops.detach(layer.weight) for layer in layers], 0)
        dtype, device = tensors.dtype(self._weight), tensors.device(self._weight)
        if (dtype, device) == ("float32", "cpu"):  # there a vector's product is faster by columns
            by_columns = tensors.clone(kernels.permute(self._weight, [1, 0]))
            self._weight = kernels.permute(by_columns, [1, 0])
        for layer in layers:
            tensors.set_storage_(layer.weight, tensors.full([0], 0, dtype, device))

    def __call__(self, x: Tensor) -> Tensor:
        return ops.linear(x, self._weight, self._bias)

    def split(self, y: Tensor, dim: int) -> list[Tensor]:
        """Cut a result into each layer's. `dim` counts its features, or equal groups of them."""
        group, narrow = sum(self._sizes) // y.shape[dim], backend().kernels.narrow
        spans = zip(self._starts, self._sizes, strict=True)
        return [narrow(y, dim, start // group, size // group) for start, size in spans]
