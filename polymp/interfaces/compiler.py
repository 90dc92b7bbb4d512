"""The contract of a compiler, with which the eager engine compiles layers and replays steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeAlias, TypeVar

from polymp.interfaces.kernels import OptimizerUpdate
from polymp.interfaces.types import Tensor

TensorFunction: TypeAlias = Callable[..., Sequence[Tensor]]
"""Takes every tensor that it reads as a positional argument. It may change those in place."""

_Function = TypeVar("_Function", bound=Callable[..., object])
_REPLAYABLE: set[object] = set()


class NotCompilable(Exception):
    """A model, a layer or a step cannot be compiled or replayed. No weight has changed."""


class CompiledProgram(Protocol):
    """Compiled code, which all functions that run the same operators may share."""

    def __call__(self, function: TensorFunction, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The differentiable result of `function(*inputs)`. It is called only to be traced."""


@dataclass(frozen=True)
class DeviceSettings:
    """The numbers of an update that change from step to step, each a float32 scalar tensor."""

    step: Tensor
    lr: Tensor
    gradient_factor: Tensor
    skip: Tensor
    """1 if the update must change nothing, and otherwise 0."""


class Compiler(ABC):
    """Only a backend with the capability "compile", and without a graph engine, needs one.

    While it traces a function, `Runtime.is_tracing` is true.
    """

    @abstractmethod
    def new_program(self, weights: int, free_dims: Sequence[int | None]) -> CompiledProgram:
        """A program that compiles at its first call, and draws the random numbers of eager code.

        Of the first `weights` inputs, the backward pass may keep only the tensors themselves and
        no casts, since ZeRO 3 frees those inputs and gathers them again. `free_dims` has, for each
        input, a dimension whose size may change from call to call, or None.
        """

    @abstractmethod
    def describe(self, tensor: Tensor, free_dim: int | None) -> Hashable:
        """All that compiled code assumes of an input: its shape, dtype, strides and the like."""

    @abstractmethod
    def duplicate(self, tensor: Tensor) -> Tensor:
        """A copy with the same description, whose changes and gradients stay its own."""

    @abstractmethod
    def gradients(
        self,
        outputs: Sequence[Tensor],
        output_gradients: Sequence[Tensor],
        inputs: Sequence[Tensor],
    ) -> Sequence[Tensor | None]:
        """The gradient of each input, or None if the outputs do not depend on it."""

    @abstractmethod
    def dependencies(self, output: Tensor, inputs: Sequence[Tensor]) -> set[int]:
        """The positions of the inputs that a gradient of `output` would reach."""

    @abstractmethod
    def skip_unreached(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], dependencies: Sequence[set[int]]
    ) -> None:
        """Let a program's input get no gradient, and not zeros, if it feeds only unused outputs."""

    @abstractmethod
    def listing_operators(self, inputs: Sequence[Tensor]) -> AbstractContextManager[list[str]]:
        """List the eager operators that run inside, with their arguments, forward and backward.

        Two functions that give the same list from their `inputs` compute the same thing.
        """

    @abstractmethod
    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record the device's work in `step`, which may run a few times first.

        The function that this returns repeats that work in the same memory, without the Python.
        A `PolympError` says that the device cannot go on eagerly either.
        """

    @abstractmethod
    def gradient_hooks(self, tensor: Tensor) -> tuple[object, ...]:
        """The functions that users have registered to see or change the tensor's gradient."""

    @abstractmethod
    def address(self, tensor: Tensor) -> int:
        """Where the tensor's memory starts, which is all that a captured step knows of it."""

    @abstractmethod
    def adamw_(
        self,
        update: OptimizerUpdate,
        settings: DeviceSettings,
        betas: tuple[float, float],
        eps: float,
    ) -> None:
        """AdamW's update, with `settings` in place of the numbers in `update`."""


def replayable(loss_fn: _Function) -> _Function:
    """Declare that a loss function runs the same operators for all batches of one shape."""
    _REPLAYABLE.add(loss_fn)
    return loss_fn


def is_replayable(loss_fn: object) -> bool:
    return any(loss_fn is known for known in _REPLAYABLE)
