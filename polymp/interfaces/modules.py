"""Primitives for looking inside the framework's modules."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

from polymp.interfaces.types import Module, Tensor

Table: TypeAlias = MutableMapping[str, "Tensor | None"]


class Modules(ABC):
    base: type[Module]
    """The class of every native module."""

    portable: type[Module]
    """`polymp.nn.Module`: `base`, or a subclass that has all of `interfaces.types.Module`."""

    linear: type[Module]
    linear_is_transposed = False
    """Whether the weight of the framework's own `linear` layer is `[in, out]`."""

    @abstractmethod
    def children(self, module: Module) -> Mapping[str, Module | None]: ...

    @abstractmethod
    def parameters(self, module: Module) -> Table:
        """The live table in which the module looks up its own parameters."""

    @abstractmethod
    def set_parameters(self, module: Module, table: Table) -> None: ...

    @abstractmethod
    def buffers(self, module: Module) -> Table: ...

    @abstractmethod
    def is_persistent(self, module: Module, buffer: str) -> bool: ...

    @abstractmethod
    def move_(self, module: Module, device: str) -> None:
        """Move its tensors. Parameters keep their identity."""

    def is_statistic(self, module: Module, parameter: str) -> bool:
        """Whether the framework keeps as a parameter what PyTorch keeps as a buffer."""
        return False

    def adapted(self, model: Module) -> AbstractContextManager[object]:
        """Stand in for native layers that ignore the seed, abort on bad input or are slow."""
        return nullcontext()
