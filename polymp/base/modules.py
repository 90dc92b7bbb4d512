"""Looking inside the modules of a framework whose API follows PyTorch's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polymp.interfaces.modules import Modules, Table

_HOOK_TABLES = (
    "_forward_pre_hooks", "_forward_hooks", "_forward_post_hooks", "_backward_pre_hooks",
    "_backward_hooks",
)  # fmt: skip


class TorchLikeModules(Modules):
    """Reads the modules' private tables, which the three frameworks name alike.

    No framework has a public way to put a computed tensor in a parameter's place, or to list hooks.
    """

    def __init__(self, base: type, linear: type, portable: type | None = None) -> None:
        self.base, self.linear, self.portable = base, linear, portable or base

    def children(self, module: Any) -> Mapping[str, Any]:
        children: Mapping[str, Any] = module._modules
        return children

    def parameters(self, module: Any) -> Table:
        table: Table = module._parameters
        return table

    def set_parameters(self, module: Any, table: Table) -> None:
        vars(module)["_parameters"] = table

    def buffers(self, module: Any) -> Table:
        table: Table = module._buffers
        return table

    def is_persistent(self, module: Any, buffer: str) -> bool:
        return buffer not in module._non_persistent_buffers_set

    def move_(self, module: Any, device: str) -> None:
        module.to(device)

    def has_hooks(self, module: Any) -> bool:
        return any(map(vars(module).get, _HOOK_TABLES))

    def hook_tables(self, module: Any) -> dict[str, Any]:
        return {name: vars(module)[name] for name in _HOOK_TABLES if name in vars(module)}
