"""The single changes that `Patches` applies to a model and undoes.

Applied again, a change installs the same object, so a compiled layer sees no difference. Two owners
may change one layer from two threads, so changes can be undone in any order.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, MutableMapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

from polymp.interfaces.types import Module, Tensor
from polymp.native.walking import TableView
from polymp.registry import backend

Wrapper: TypeAlias = Callable[..., Any]
"""Called as `wrapper(forward, *args, **kwargs)`, where `forward` is what it stands in for."""

Converter: TypeAlias = Callable[[Tensor], Tensor]
Condition: TypeAlias = Callable[[], bool]


class Change(Protocol):
    def apply(self) -> None: ...

    def undo(self) -> None: ...


@dataclass(eq=False)
class WrappedCall:
    """What a wrapped layer has in place of its method."""

    wrapper: Wrapper
    inner: Callable[..., Any]
    is_transparent: bool
    only_if: Condition | None
    replaced: Callable[..., Any] | None = None
    """What the layer had among its own attributes; None if `inner` is its class's method."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.only_if and not self.only_if():
            return self.inner(*args, **kwargs)
        return self.wrapper(self.inner, *args, **kwargs)


class _TemporaryCall(WrappedCall):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the layer that is made meanwhile is not wrapped."""
        return _itself, (self.inner,)


class WrappedMethod:
    def __init__(
        self,
        layer: Module,
        method: str,
        wrapper: Wrapper,
        transparent: bool,
        only_if: Condition | None,
    ) -> None:
        self._layer, self._method = layer, method
        self._call = _TemporaryCall(wrapper, getattr(layer, method), transparent, only_if)

    def apply(self) -> None:
        attributes, inner = vars(self._layer), getattr(self._layer, self._method)
        if self._call.inner != inner:
            self._call = replace(self._call, inner=inner)
        self._call.replaced = attributes.get(self._method)
        attributes[self._method] = self._call

    def undo(self) -> None:
        attributes, call = vars(self._layer), self._call
        outer = attributes.get(self._method)
        if outer is not call:
            while isinstance(outer, WrappedCall) and outer.inner is not call:
                outer = outer.inner
            if isinstance(outer, WrappedCall):
                outer.inner, outer.replaced = call.inner, call.replaced
                return
        if call.replaced is None:
            attributes.pop(self._method, None)
        else:
            attributes[self._method] = call.replaced


class ConvertedParameters(TableView, MutableMapping[str, "Tensor | None"]):
    """It takes the place of the table in which the layer looks up its parameters."""

    def __init__(
        self,
        layer: Module,
        convert: Converter,
        listed: bool,
        keys: Collection[str] | None,
        only_if: Condition | None,
    ) -> None:
        self._layer, self._convert, self._listed = layer, convert, listed
        self._keys, self._only_if = keys, only_if

    def apply(self) -> None:
        self._table = table = backend().modules.parameters(self._layer)
        self.original = table.original if isinstance(table, TableView) else table
        backend().modules.set_parameters(self._layer, self)

    def undo(self) -> None:
        outer = backend().modules.parameters(self._layer)
        while isinstance(outer, ConvertedParameters) and outer is not self:
            if outer._table is self:
                outer._table = self._table
                return
            outer = outer._table
        backend().modules.set_parameters(self._layer, self._table)

    def __getitem__(self, key: str) -> Tensor | None:
        value = self._table[key]
        if value is None or (self._keys is not None and key not in self._keys):
            return value
        return value if self._only_if and not self._only_if() else self._convert(value)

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
        return super().items() if self._listed else self._table.items()

    def values(self) -> Any:
        return super().values() if self._listed else self._table.values()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the layer that is made meanwhile gets a plain table."""
        return _itself, (self.original,)


_overrides: dict[tuple[int, str], tuple[object, list[OverriddenAttribute]]] = {}
"""For each attribute that is overridden now: its own value, and the changes in their order."""


class OverriddenAttribute:
    def __init__(self, target: object, attribute: str, value: object) -> None:
        self._target, self._attribute, self._value = target, attribute, value
        self._key = id(target), attribute

    def apply(self) -> None:
        present = getattr(self._target, self._attribute)
        _, changes = _overrides.setdefault(self._key, (present, []))
        changes.append(self)
        setattr(self._target, self._attribute, self._value)

    def undo(self) -> None:
        own, changes = _overrides[self._key]
        changes.remove(self)
        if not changes:
            del _overrides[self._key]
        setattr(self._target, self._attribute, changes[-1]._value if changes else own)


def _itself(value: object) -> object:
    return value
