"""The contract through which a backend lets the core capture its models."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Literal

from polymp.errors import SetupError
from polymp.interfaces.types import Module, Tensor
from polymp.interfaces.weights import ParameterSettings
from polymp.porting.capture.example import Example, Inputs
from polymp.porting.capture.graph import TracedCall
from polymp.porting.capture.tensors import ModelTensors
from polymp.porting.program import Layer


class NeedsFixedSizes(SetupError):
    """The capture should be made again with fewer free sizes, if any are left."""


class Tracer(ABC):
    """What is a framework's own in a capture. `BackendSpec.tracer` names the subclass."""

    lost_values: str
    """Says what a trace can miss so that outputs differ, and what to do about it."""
    lost_gradients: str
    """Says the same for gradients."""
    assumes_no_ones = False
    """Whether a trace may be wrong where a free size is 1, without recording that."""

    def __init__(self, model: Module, args: Sequence[object], kwargs: dict[str, object]) -> None:
        self.example = Example(model, tuple(args), kwargs)

    @abstractmethod
    def trace(self, inputs: Inputs, tensors: ModelTensors, stock: Collection[Module]) -> TracedCall:
        """Record the model in its present mode, with as many free sizes as `example.frees` allows.

        A call of one of the `stock` layers becomes a single operation.
        """

    @abstractmethod
    def stock_form(self, layer: Module) -> Layer | None:
        """Return the layer of `polymp.nn` that computes the same as this one's class, if any."""

    @abstractmethod
    def container(self, layer: Module) -> Literal["list", "dict"] | None:
        """Tell whether the layer is one of the framework's lists or dicts of layers."""

    @abstractmethod
    def comparing(self, training: bool, in_float64: bool) -> AbstractContextManager[object]:
        """Return a context in which a random draw depends only on its number of elements.

        With `in_float64`, whatever asks for float32 gets float64.
        """

    @abstractmethod
    def gradients(
        self, ends: Sequence[Tensor], weights: Sequence[Tensor], sources: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        """Differentiate the weighted sum of `ends`, and leave every stored gradient as it is."""

    def has_backward(self, training: bool) -> bool:
        """Tell whether the framework can differentiate the model in this mode at all."""
        return True

    def settings_of(self, parameter: Tensor) -> ParameterSettings:
        return ParameterSettings()
