"""Changing how a model's layers run, and undoing that."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

from polymp.interfaces.modules import Table
from polymp.interfaces.types import Module, Tensor
from polymp.native.walking import Slot, TableView, distinct_layers
from polymp.registry import backend


def intercept(layer: Module, around: Callable[..., Any], method: str = "forward") -> None:
    """Run `around(forward, *args, **kwargs)` in place of the layer's `forward`.

    Unlike hooks, this means the same in every framework, and can put a `with` around the call.
    """
    vars(layer)[method] = functools.partial(around, getattr(layer, method))


@contextlib.contextmanager
def intercepted(
    layer: Module, around: Callable[..., Any], method: str = "forward"
) -> Iterator[None]:
    own = vars(layer)
    previous = own.get(method)
    intercept(layer, around, method)
    try:
        yield
    finally:
        if previous is None:
            del own[method]
        else:
            own[method] = previous


@contextlib.contextmanager
def read_through(
    layer: Module, convert: Callable[[str, Tensor], Tensor], also_listed: bool = False
) -> Iterator[None]:
    """Make `layer.weight` and its like give `convert(key, parameter)`, whoever reads them.

    `parameters()` still lists what it did before, unless `also_listed`.
    """
    modules = backend().modules
    table = modules.parameters(layer)
    modules.set_parameters(layer, _ConvertingTable(table, convert, also_listed))
    try:
        yield
    finally:
        modules.set_parameters(layer, table)


@contextlib.contextmanager
def substituted(replacements: Iterable[tuple[Slot, Tensor | None]]) -> Iterator[None]:
    """Put other tensors in a model's slots."""
    changes = [(slot, slot.tensor, tensor) for slot, tensor in replacements]
    for slot, _, tensor in changes:
        slot.table[slot.key] = tensor
    try:
        yield
    finally:
        for slot, original, _ in changes:
            slot.table[slot.key] = original


@contextlib.contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Evaluation mode, after which each layer has its own mode again."""
    modes = [(layer, layer.training) for layer in distinct_layers(model)]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])
        for layer, training in modes:
            layer.training = training


class _ConvertingTable(TableView, MutableMapping[str, "Tensor | None"]):
    def __init__(
        self, table: Table, convert: Callable[[str, Tensor], Tensor], also_listed: bool
    ) -> None:
        self._table, self._convert, self._also_listed = table, convert, also_listed
        self.original: Table = getattr(table, "original", table)

    def __getitem__(self, key: str) -> Tensor | None:
        value = self._table[key]
        return None if value is None else self._convert(key, value)

    def __setitem__(self, key: str, value: Tensor | None) -> None:
        self._table[key] = value

    def __delitem__(self, key: str) -> None:
        del self._table[key]

    def __contains__(self, key: object) -> bool:
        return key in self._table

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)

    def items(self) -> Any:
        return super().items() if self._also_listed else self._table.items()
