"""A linear layer with a low-rank adapter."""

from __future__ import annotations

from typing import Any

from polymp import ops
from polymp.distributed.mesh import current_mesh
from polymp.distributed.tensor_parallel import sums_gradient_over_sequence_ranks
from polymp.interfaces.types import Tensor
from polymp.native import walking
from polymp.native.roles import is_conv1d
from polymp.nn.dense import Linear
from polymp.nn.module import Module
from polymp.nn.parallel import ColumnParallelLinear, ParallelLayer, RowParallelLinear
from polymp.numerics.policy import active_policy, precision_context, upcast
from polymp.registry import backend


class LoraLinear(Module):
    """`linear(x) + alpha / rank * lora_B(lora_A(x))`, under the names that peft gives those.

    Of a split linear's adapter, the matrix on the split side is split too. The other is whole.
    """

    def __init__(self, linear: Any, rank: int, alpha: float) -> None:
        super().__init__()
        self.rank, self.alpha = rank, alpha
        self._adapted = linear  # weight files and checkpoints leave this name out
        inputs, outputs = self.in_features, self.out_features = _features(linear)
        plain: dict[str, Any] = {"bias": False, "device": walking.device_of(linear)}
        split: Any = {
            key: getattr(linear, key, None) for key in ("group", "sequence_parallel")
        } | plain
        whole = _OnPositions if split["sequence_parallel"] else Linear
        self.lora_A: Any = (
            RowParallelLinear(inputs, rank, split_input=linear.split_input, **split)
            if isinstance(linear, RowParallelLinear)
            else whole(inputs, rank, **plain)
        )
        with current_mesh().random.without_initial_weights():
            self.lora_B: Any = (
                ColumnParallelLinear(rank, outputs, gather_output=linear.gather_output, **split)
                if isinstance(linear, ColumnParallelLinear)
                else whole(rank, outputs, **plain)
            )
        for each in self.lora_A, self.lora_B:
            if isinstance(each, ParallelLayer):
                each.packed_parts, each.is_planned = linear.packed_parts, linear.is_planned
        self.train() if linear.training else self.eval()

    def forward(self, x: Tensor) -> Any:
        y, low = self._adapted(x), self.lora_A(x if active_policy() else upcast(x))
        return y + ops.astype(self.lora_B(low * (self.alpha / self.rank)), ops.dtype(y))

    @property
    def weight(self) -> Tensor:
        """With the adapter in it, for a parent that multiplies by itself."""
        weight = self._adapted.weight
        with precision_context(None):
            change = ops.matmul(self.lora_B.weight, self.lora_A.weight) * (self.alpha / self.rank)
        change = ops.transpose(change, 0, 1) if is_transposed(self._adapted) else change
        return ops.astype(upcast(weight) + change, ops.dtype(weight))

    @property
    def bias(self) -> Any:
        return self._adapted.bias


class _OnPositions(Linear):
    """Under sequence parallel each rank applies it to some positions."""

    sequence_parallel = True

    def forward(self, x: Tensor) -> Tensor:
        weight = sums_gradient_over_sequence_ranks(
            self.weight, current_mesh().tp_group, self.sequence_parallel
        )
        return self._linear(x, weight, None)


def is_transposed(linear: Any) -> bool:
    """Whether a linear of any kind has a weight of `[in, out]`."""
    if isinstance(linear, (Linear, ParallelLayer)):
        return linear.transposed
    return is_conv1d(linear) or backend().modules.linear_is_transposed


def _features(linear: Any) -> tuple[int, int]:
    if isinstance(linear, ParallelLayer):
        return linear.in_features, linear.out_features
    inputs, outputs = tuple(linear.weight.shape)[:: 1 if is_transposed(linear) else -1]
    return inputs, outputs
