"""Modules that hold other modules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from polymp.native import walking
from polymp.nn.module import Module
from polymp.registry import backend


class _Container(Module):
    def __len__(self) -> int:
        return len(self._members())

    def _members(self) -> dict[str, Any]:
        return dict(backend().modules.children(self))

    def _add(self, name: str, module: Module) -> None:
        walking.check_module(module)
        self.add_module(name, module)


class ModuleList(_Container):
    """A list of modules that registers each as a child, so that its parameters are trained.

    It supports `len`, iteration, slicing, and reading or replacing a module by index.

    Args:
        modules: The first members, either polymp's modules or the framework's own.

    Raises:
        SetupError: A member is not a module of the backend in use.

    Example:
        >>> layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        >>> len(layers[1:]), len(list(layers.parameters()))
        (2, 6)
    """

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        super().__init__()
        for module in modules:
            self.append(module)

    def append(self, module: Module) -> None:
        """Add a module at the end.

        Raises:
            SetupError: `module` is not a module of the backend in use.
        """
        self._add(str(len(self)), module)

    def __iter__(self) -> Iterator[Module]:
        return iter(self._members().values())

    def __getitem__(self, index: int | slice) -> Any:
        chosen = list(self)[index]
        return self._from_slice(chosen) if isinstance(chosen, list) else chosen

    def __setitem__(self, index: int, module: Module) -> None:
        self._add(list(self._members())[index], module)

    def _from_slice(self, modules: list[Module]) -> ModuleList:
        return ModuleList(modules)


class Sequential(ModuleList):
    """A `ModuleList` that calls its modules in order, each on the output of the one before.

    Args:
        modules: The modules to call, either polymp's or the framework's own.

    Raises:
        SetupError: A member is not a module of the backend in use.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> tuple(model(ops.ones([5, 4])).shape)
        (5, 2)
    """

    def __init__(self, *modules: Module) -> None:
        super().__init__(modules)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x

    def _from_slice(self, modules: list[Module]) -> ModuleList:
        return Sequential(*modules)


class ModuleDict(_Container):
    """A dictionary of modules that registers each as a child, so that its parameters are trained.

    It supports `len`, iteration over the names, and reading or setting a module by name.

    Args:
        modules: The first members by name, either polymp's modules or the framework's own.

    Raises:
        SetupError: A member is not a module of the backend in use.

    Example:
        >>> heads = nn.ModuleDict({"policy": nn.Linear(8, 4)})
        >>> heads["value"] = nn.Linear(8, 1)
        >>> list(heads)
        ['policy', 'value']
    """

    def __init__(self, modules: Mapping[str, Module] | None = None) -> None:
        super().__init__()
        for name, module in (modules or {}).items():
            self[name] = module

    def __iter__(self) -> Iterator[str]:
        return iter(self._members())

    def __getitem__(self, name: str) -> Any:
        return self._members()[name]

    def __setitem__(self, name: str, module: Module) -> None:
        self._add(name, module)

    def items(self) -> Iterable[tuple[str, Module]]:
        """Return the pairs of name and module, in the order in which they were added."""
        return self._members().items()

    def values(self) -> Iterable[Module]:
        """Return the modules, in the order in which they were added."""
        return self._members().values()
