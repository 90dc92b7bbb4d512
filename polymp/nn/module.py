"""The base class of models. Importing this binds the backend."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from polymp import ops
from polymp.interfaces.types import Tensor
from polymp.native.arrays import tensor
from polymp.registry import backend

if TYPE_CHECKING:
    from polymp.interfaces.types import Module as Module
else:
    Module = backend().modules.portable


def Parameter(data: Any, requires_grad: bool = True) -> Tensor:
    """A native parameter with a copy of an array or a tensor."""
    parameter = backend().tensors.parameter(tensor(data))
    backend().autograd.set_requires_grad(parameter, requires_grad)
    return parameter


class Layer(Module):
    """The base of polymp's own layers with weights."""

    follows_precision = True
    """It computes through `polymp.ops`, so the precision wrapper need not cast for it."""

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The product of a linear layer, which FP8 replaces."""
        return ops.linear(x, weight, bias)
