"""Mapping a function over nested containers."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to every leaf of nested mappings, lists, tuples and dataclasses.

    Containers keep their types and are never modified. One in which no leaf changed is returned
    as it is, so that a model can still fill a cache that its caller passed in.
    """
    if not _is_container(type(tree)):  # type: ignore[arg-type]
        return function(tree)
    if isinstance(tree, Mapping):
        changes = _changes(function, tree)
        if not changes:
            return tree
        if not isinstance(tree, MutableMapping):
            return type(tree)({**tree, **changes})  # type: ignore[call-arg]
        result = copy.copy(tree)
        for key, value in changes.items():
            result[key] = value
        return result
    if isinstance(tree, (list, tuple)):
        changes = _changes(function, dict(enumerate(tree)))
        if not changes:
            return tree
        items = [changes.get(index, item) for index, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    names = [field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name)]
    changes = _changes(function, {name: getattr(tree, name) for name in names})
    instance = copy.copy(tree) if changes else tree
    for name, value in changes.items():
        object.__setattr__(instance, name, value)  # the dataclass may be frozen
    return instance


def tree_leaves(tree: Any) -> list[Any]:
    """List the leaves of nested containers, in the order in which `tree_map` visits them."""
    leaves: list[Any] = []

    def collect(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    tree_map(collect, tree)
    return leaves


def with_leaves(tree: Any, is_replaced: Callable[[Any], bool], values: Iterable[Any]) -> Any:
    """Put `values`, in order, in the places of the leaves that `is_replaced` picks."""
    remaining = iter(values)
    return tree_map(lambda leaf: next(remaining) if is_replaced(leaf) else leaf, tree)


@functools.lru_cache(1024)
def _is_container(kind: type) -> bool:
    return issubclass(kind, (Mapping, list, tuple)) or dataclasses.is_dataclass(kind)


def _changes(function: Callable[[Any], Any], items: Mapping[Any, Any]) -> dict[Any, Any]:
    """Map over each value, and return only the results that are new objects."""
    mapped = ((key, old, tree_map(function, old)) for key, old in items.items())
    return {key: new for key, old, new in mapped if new is not old}
