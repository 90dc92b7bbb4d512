"""Changing how a model's layers run, and undoing that."""

from __future__ import annotations

import contextlib
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any, Protocol, TypeAlias

from polymp.interfaces.types import Module, Tensor
from polymp.native.walking import Slot, TableView, distinct_layers, owns_parameters
from polymp.registry import backend

Wrapper: TypeAlias = Callable[..., Any]
"""Called as `wrapper(forward, *args, **kwargs)`, where `forward` is what it stands in for."""

Converter: TypeAlias = Callable[[Tensor], Tensor]


class Patches:
    """The one owner of the changes that some features make to a model.

    A feature is a function that declares its changes through `wrap`, `convert_parameters` and
    `override`. It is asked once, and again only if the model's layers change. A later feature's
    wrapper runs around an earlier one's.

    The changes are in force inside `with patches:`, which may nest and may be entered from
    several threads. Outside it the model is exactly as its user made it, so that it can be
    called in fp32, copied, pickled or exported between two steps.
    """

    def __init__(self, model: Module, *features: Callable[[Patches], None]) -> None:
        self.model, self._features = model, features
        self._changes: list[_Change] = []
        self._layers: list[Module] = []
        self._structure: list[object] = []
        self._users, self._lock = 0, threading.Lock()

    def wrap(
        self, layer: Module, wrapper: Wrapper, method: str = "forward", transparent: bool = False
    ) -> None:
        """Run `wrapper` in place of one of the layer's methods.

        Unlike a hook, this means the same in every framework, and can put a `with` around the call.
        A `transparent` wrapper neither looks at the result nor calls the layer again later.
        """
        self._changes.append(_WrappedMethod(layer, method, wrapper, transparent))

    def convert_parameters(self, layer: Module, convert: Converter, listed: bool = False) -> None:
        """Make `layer.weight` and its like give `convert(parameter)`, whoever reads them.

        `layer.parameters()` gives the converted tensors only if `listed`.
        """
        self._changes.append(_ConvertedParameters(layer, convert, listed))

    def override(self, target: object, attribute: str, value: object) -> None:
        """Give an existing attribute another value."""
        self._changes.append(_OverriddenAttribute(target, attribute, value))

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._collect_changes()
                for change in self._changes:
                    change.apply()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for change in reversed(self._changes):
                    change.undo()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy asks the copied features for its own changes."""
        return Patches, (self.model, *self._features)

    def _collect_changes(self) -> None:
        now = _structure_of(self._layers)
        if (
            now
            and len(now) == len(self._structure)
            and all(map(operator.is_, now, self._structure))
        ):
            return
        self._changes, self._layers = [], []
        for feature in self._features:
            feature(self)
        self._layers = distinct_layers(self.model)
        self._structure = _structure_of(self._layers)


def wrap_for_good(layer: Module, wrapper: Wrapper) -> None:
    """Like `Patches.wrap`, for a layer whose weights have changed so that there is no way back."""
    _WrappedMethod(layer, "forward", wrapper, transparent=False).apply()


def is_wrapped(layer: Module, method: str = "forward") -> bool:
    """Whether polymp or a user has replaced the method on this very layer, and it matters.

    It does not for a transparent wrapper.
    """
    call = vars(layer).get(method)
    while isinstance(call, WrappedCall) and call.is_transparent:
        call = call.inner
    return call is not None and call != MethodType(getattr(type(layer), method), layer)


@contextlib.contextmanager
def substituted(replacements: Iterable[tuple[Slot, Tensor | None]]) -> Iterator[None]:
    """Put other tensors in a model's slots for the length of a `with` block."""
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
    """Put a model in evaluation mode. Afterwards each layer has its own mode again."""
    modes = [(layer, layer.training) for layer in distinct_layers(model)]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])
        for layer, training in modes:
            layer.training = training


def _structure_of(layers: list[Module]) -> list[object]:
    """What features look at when they choose their changes."""
    children = backend().modules.children
    found: list[object] = []
    for layer in layers:
        found += type(layer), owns_parameters(layer), *children(layer).values()
    return found


class _Change(Protocol):
    """Applied again, a change installs the same object, so a compiled layer sees no difference."""

    def apply(self) -> None: ...

    def undo(self) -> None: ...


@dataclass(frozen=True, eq=False)
class WrappedCall:
    """What a wrapped layer has in place of its method."""

    wrapper: Wrapper
    inner: Callable[..., Any]
    is_transparent: bool

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.wrapper(self.inner, *args, **kwargs)


class _WrappedMethod:
    def __init__(self, layer: Module, method: str, wrapper: Wrapper, transparent: bool) -> None:
        self._layer, self._method = layer, method
        self._call = WrappedCall(wrapper, getattr(layer, method), transparent)

    def apply(self) -> None:
        attributes, inner = vars(self._layer), getattr(self._layer, self._method)
        if self._call.inner != inner:
            self._call = replace(self._call, inner=inner)
        self._replaced = attributes.get(self._method)
        attributes[self._method] = self._call

    def undo(self) -> None:
        if self._replaced is None:
            del vars(self._layer)[self._method]
        else:
            vars(self._layer)[self._method] = self._replaced


class _ConvertedParameters(TableView, MutableMapping[str, "Tensor | None"]):
    """It takes the place of the table in which the layer looks up its parameters."""

    def __init__(self, layer: Module, convert: Converter, listed: bool) -> None:
        self._layer, self._convert, self._listed = layer, convert, listed

    def apply(self) -> None:
        self._table = table = backend().modules.parameters(self._layer)
        self.original = table.original if isinstance(table, TableView) else table
        backend().modules.set_parameters(self._layer, self)

    def undo(self) -> None:
        backend().modules.set_parameters(self._layer, self._table)

    def __getitem__(self, key: str) -> Tensor | None:
        value = self._table[key]
        return None if value is None else self._convert(value)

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


class _OverriddenAttribute:
    def __init__(self, target: object, attribute: str, value: object) -> None:
        self._target, self._attribute, self._value = target, attribute, value

    def apply(self) -> None:
        self._replaced = getattr(self._target, self._attribute)
        setattr(self._target, self._attribute, self._value)

    def undo(self) -> None:
        setattr(self._target, self._attribute, self._replaced)
