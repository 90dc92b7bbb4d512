"""The base class of models. Importing this binds the backend."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from polymp import ops
from polymp.interfaces.modules import PortableLayer
from polymp.interfaces.types import Tensor
from polymp.native import deferring
from polymp.native.arrays import tensor
from polymp.registry import backend

if TYPE_CHECKING:
    from polymp.interfaces.types import Module as Module
else:
    Module = backend().modules.portable


def Parameter(data: Any, requires_grad: bool = True) -> Tensor:
    """Make a native parameter on the mesh's device.

    Args:
        data: An array, a tensor or nested lists, which are copied as by `polymp.tensor`.
        requires_grad: False freezes it.

    Example:
        >>> polymp.to_numpy(nn.Parameter([1.0, 2.0])).tolist()
        [1.0, 2.0]
    """
    parameter = backend().tensors.parameter(tensor(data))
    backend().autograd.set_requires_grad(parameter, requires_grad)
    return parameter


class Layer(Module, PortableLayer):
    """The base of polymp's own layers with weights."""

    def __init__(self) -> None:
        super().__init__()
        deferring.note(self)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The product of a linear layer, which FP8 replaces."""
        return ops.linear(x, weight, bias)
