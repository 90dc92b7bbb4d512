"""Primitives for looking inside the framework's modules."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeAlias

from polymp.interfaces.types import Module, Tensor

Table: TypeAlias = MutableMapping[str, "Tensor | None"]
"""A module's own parameters or buffers, by attribute name."""


@dataclass(frozen=True)
class StandIn:
    """How polymp runs a native layer that ignores the seed, aborts on bad input or is slow."""

    wrapper: Callable[..., Any] | None = None
    """Called as `wrapper(forward, *args, **kwargs)` in place of the layer's `forward`."""
    attributes: Mapping[str, object] = field(default_factory=dict)
    """Values that the layer's attributes take meanwhile."""


class Modules(ABC):
    """How the framework stores a model's layers and tensors."""

    base: type[Module]
    """The class of every native module."""

    portable: type[Module]
    """`polymp.nn.Module`: `base`, or a subclass that has all of `interfaces.types.Module`."""

    linear: type[Module]
    """The framework's own linear layer."""

    statistic_names: Collection[str] = ()
    """The parameters in which the framework keeps what PyTorch keeps in buffers."""
    linear_is_transposed = False
    """Whether the weight of the framework's own linear layer is `[in, out]`."""

    state_reader = "state_dict"
    """The method that a model's `state_dict` calls on each layer inside it."""

    @abstractmethod
    def children(self, module: Module) -> Mapping[str, Module | None]:
        """The module's direct children, by attribute name."""

    @abstractmethod
    def parameters(self, module: Module) -> Table:
        """The live table in which the module looks up its own parameters."""

    @abstractmethod
    def set_parameters(self, module: Module, table: Table) -> None:
        """Make the module look up its parameters in another table."""

    @abstractmethod
    def buffers(self, module: Module) -> Table:
        """The live table in which the module looks up its own buffers."""

    @abstractmethod
    def is_persistent(self, module: Module, buffer: str) -> bool:
        """Whether a buffer belongs in the module's state dict."""

    @abstractmethod
    def move_(self, module: Module, device: str) -> None:
        """Move the module's tensors to a device. Parameters keep their identity."""

    def has_hooks(self, module: Module) -> bool:
        """Whether calling the module may run more than its `forward`.

        polymp takes a short cut past a layer only if not, so True is always safe.
        """
        return True

    def hook_tables(self, module: Module) -> Mapping[str, Any]:
        """The module's own tables of hooks, by the names of the attributes that hold them."""
        return {}

    def ported_forward(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Return a port's `forward`, guarded against what the framework's own tools cannot do."""
        return forward

    def stand_in(self, layer: Module) -> StandIn | None:
        """How to run this layer under a trainer or a precision wrapper, if not as it is."""
        return None


class PortableLayer:
    """The base of polymp's layers with weights. They cast for themselves, through `polymp.ops`."""

    sequence_parallel = False
    """Whether the layer sums its weights' gradients over the ranks that split the positions."""


@dataclass(frozen=True)
class ModelMethods:
    """The optional methods through which a model tells the trainer about itself."""

    recompute_layers: Callable[[], Iterable[Module]] | None
    """Gives the layers that `recompute=True` means."""
    pipeline_stages: Callable[[int], Iterable[Iterable[Module]]] | None
    """Gives the layers of each of that many pipeline stages."""
    checkpoint_info: Callable[[], Mapping[str, Any]] | None
    """Gives what a checkpoint's manifest stores under "model"."""
    checkpoint_files: Callable[[], Mapping[str, bytes]] | None
    """Gives the contents of the files that a checkpoint keeps as attachments, by name."""

    @staticmethod
    def of(model: Module) -> ModelMethods:
        return ModelMethods(*(getattr(model, each.name, None) for each in fields(ModelMethods)))
