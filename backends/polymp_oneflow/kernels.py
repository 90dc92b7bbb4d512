"""OneFlow's operators, where their meaning or their signature is not PyTorch's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import oneflow as flow
from oneflow import Tensor
from oneflow.nn import functional

from polymp.base.kernels import TorchLikeKernels
from polymp.distributed.mesh import current_mesh
from polymp.interfaces.kernels import Kernels, Pair
from polymp.interfaces.types import Shape
from polymp_oneflow import private
from polymp_oneflow.dropout import DROPOUT_FUNCTIONS
from polymp_oneflow.randomness import Randomness
from polymp_oneflow.replacements import REPLACEMENTS
from polymp_oneflow.tensors import destination


class OneFlowKernels(TorchLikeKernels):
    def __init__(self, randomness: Randomness) -> None:
        super().__init__(flow)
        self._randomness = randomness
        self.replacements = {**REPLACEMENTS, "rand": self._rand}

    def autocast(self, device: str, dtype: str | None) -> AbstractContextManager[object]:
        if device == "cpu" or private.is_tracing():  # a graph has enable_amp instead
            return contextlib.nullcontext()
        return super().autocast(device, dtype)

    def dropout_functions(self) -> Sequence[tuple[object, str, Callable[..., Any]]]:
        return DROPOUT_FUNCTIONS

    def is_autocasting(self, device: str) -> bool:
        return flow.is_autocast_enabled()

    def arange(self, count: int, device: str) -> Tensor:
        return flow.arange(count, **destination(device))

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.ndim == 1:
            return functional.linear(x.unsqueeze(0), weight, bias).squeeze(0)
        return functional.linear(x, weight, bias)

    def embedding(self, ids: Tensor, weight: Tensor) -> Tensor:
        return _widened(lambda table: functional.embedding(ids, table), weight)

    def max_pool2d(self, x: Tensor, kernel: Pair, stride: Pair, padding: Pair) -> Tensor:
        return _widened(functional.max_pool2d, x, kernel, stride, padding)

    def avg_pool2d(self, x: Tensor, kernel: Pair, stride: Pair, padding: Pair) -> Tensor:
        return _widened(functional.avg_pool2d, x, kernel, stride, padding)

    def adaptive_avg_pool2d(self, x: Tensor, size: Pair) -> Tensor:
        return _widened(functional.adaptive_avg_pool2d, x, size)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.sparse_softmax_cross_entropy(labels, logits)

    layer_norm = Kernels.layer_norm  # the composed form, since OneFlow has no CPU kernel for it

    def dropout(self, x: Tensor, p: float) -> Tensor:
        return x * ((self._noise(x) >= p).to(x.dtype) / (1 - p))

    def _rand(self, shape: Shape, device: str) -> Tensor:
        return self._noise(self.tensors.full(shape, 0, "float32", device))

    def _noise(self, x: Tensor) -> Tensor:
        # OneFlow's own dropout gives every site in a graph the same mask, whatever the seed.
        # On a global tensor the ranks need one seed, from which OneFlow derives each shard's.
        shared = x.is_lazy or x.is_global
        seed = current_mesh().random.next_site() if shared else self._randomness.next_mask_seed()
        generator = flow.Generator()
        generator.manual_seed(seed)
        if x.is_global:
            whole = [flow.sbp.broadcast if s == flow.sbp.partial_sum else s for s in x.sbp]
            return flow.rand(*x.shape, generator=generator, placement=x.placement, sbp=whole)
        return flow.rand(tuple(x.shape), generator=generator, device=x.device)


def _widened(operator: Callable[..., Tensor], x: Tensor, *settings: object) -> Tensor:
    """Apply an operator that has no bf16 kernel on any device, in float32 if need be."""
    if x.dtype != flow.bfloat16:
        return operator(x, *settings)
    return operator(x.to(flow.float32), *settings).to(flow.bfloat16)
