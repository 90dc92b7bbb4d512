"""Putting mutable Python objects back, for a while, as they were earlier."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeAlias

_Container: TypeAlias = "list[Any] | dict[Any, Any]"


class Contents:
    """What the lists, dicts and objects that can be reached from `root` hold at this moment.

    It copies references only, and does not look into callables, nor where `is_opaque` says so.
    """

    def __init__(self, root: object, is_opaque: Callable[[Any], bool]) -> None:
        self._held: list[tuple[_Container, list[Any]]] = []
        pending, seen = [root], set()
        while pending:
            value = pending.pop()
            if id(value) in seen or is_opaque(value):
                continue
            seen.add(id(value))
            if isinstance(value, (list, dict)):
                self._held.append((value, _items(value)))
                pending += self._held[-1][1]
            elif isinstance(value, tuple):
                pending += value
            elif hasattr(value, "__dict__") and not (
                callable(value) or isinstance(value, ModuleType)
            ):
                pending.append(vars(value))

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Give each object its earlier contents, and afterwards its present ones again."""
        present = [(container, _items(container)) for container, _ in self._held]
        try:
            for container, items in self._held:
                _refill(container, items)
            yield
        finally:
            for container, items in present:
                _refill(container, items)


def _items(container: _Container) -> list[Any]:
    """A list's items, or a dict's keys followed by its values."""
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _refill(container: _Container, items: list[Any]) -> None:
    now = _items(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    if isinstance(container, list):
        container[:] = items
        return
    container.clear()
    for key, value in zip(items, items[len(items) // 2 :], strict=False):
        container[key] = value
