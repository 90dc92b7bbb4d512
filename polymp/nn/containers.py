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
    """Layers by index."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        super().__init__()
        for module in modules:
            self.append(module)

    def append(self, module: Module) -> None:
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
    """Layers that run one after the other."""

    def __init__(self, *modules: Module) -> None:
        super().__init__(modules)

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x

    def _from_slice(self, modules: list[Module]) -> ModuleList:
        return Sequential(*modules)


class ModuleDict(_Container):
    """Layers by name."""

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
        return self._members().items()

    def values(self) -> Iterable[Module]:
        return self._members().values()
