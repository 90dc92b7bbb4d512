"""Changing how a model's layers run, and undoing that.

Applied again, a change installs the same object, so a compiled layer sees no difference. Two owners
may change one layer from two threads, so changes can be undone in any order.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any, Protocol, TypeAlias

from polymp.interfaces.types import Module, Tensor
from polymp.native.fingerprint import Fingerprint
from polymp.native.walking import Slot, TableView, distinct_layers
from polymp.registry import backend

Wrapper: TypeAlias = Callable[..., Any]
"""Called as `wrapper(forward, *args, **kwargs)`, where `forward` is what it stands in for."""

Converter: TypeAlias = Callable[[Tensor], Tensor]
Condition: TypeAlias = Callable[[], bool]

# One for all owners, since two may change the same layer. A finalizer may take it again.
_LOCK = threading.RLock()


class Patches:
    """The one owner of the changes that some features make to a model.

    A feature is a function that declares its changes through `wrap`, `convert_parameters`,
    `override` and `hold`. It is asked once, and again if the model changes, unless an owner that
    watches for that itself turns `follows_model` off. A later feature's wrapper runs around an
    earlier one's.

    The changes are in force inside `with patches:`, which may nest and may be entered from
    several threads. Outside it the model is exactly as its user made it, so that it can be
    called in fp32, copied, pickled or exported between two steps.

    Where `only_if` returns False, as it may for one thread, wrappers and converters do nothing.
    """

    def __init__(
        self,
        model: Module,
        *features: Callable[[Patches], None],
        only_if: Condition | None = None,
        follows_model: bool = True,
    ) -> None:
        self.model, self._features, self.only_if = model, features, only_if
        self._changes: list[Change] = []
        self._contexts: list[Callable[[], contextlib.AbstractContextManager[object]]] = []
        self._held = contextlib.ExitStack()
        self._fingerprint: Fingerprint | None = None
        self._follows_model = follows_model
        self._users = 0

    def wrap(
        self, layer: Module, wrapper: Wrapper, method: str = "forward", transparent: bool = False
    ) -> None:
        """Run `wrapper` in place of one of the layer's methods.

        Unlike a hook, this means the same in every framework, and can put a `with` around the call.
        A `transparent` wrapper neither looks at the result nor calls the layer again later.
        """
        self._changes.append(WrappedMethod(layer, method, wrapper, transparent, self.only_if))

    def convert_parameters(
        self,
        layer: Module,
        convert: Converter,
        listed: bool = False,
        keys: Collection[str] | None = None,
    ) -> None:
        """Make `layer.weight` and its like give `convert(parameter)`, whoever reads them.

        `layer.parameters()` gives the converted tensors only if `listed`. `keys` names the
        parameters to convert, if not all.
        """
        self._changes.append(ConvertedParameters(layer, convert, listed, keys, self.only_if))

    def override(self, target: object, attribute: str, value: object) -> None:
        """Give an existing attribute another value."""
        self._changes.append(OverriddenAttribute(target, attribute, value))

    def hold(self, context: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        """Stay inside `context()` while the changes are in force. Any thread may leave it."""
        self._contexts.append(context)

    def __enter__(self) -> None:
        with _LOCK:
            if not self._users:
                self._collect_changes()
                for change in self._changes:
                    change.apply()
                for context in self._contexts:
                    self._held.enter_context(context())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with _LOCK:
            self._users -= 1
            if not self._users:
                for change in reversed(self._changes):
                    change.undo()
                self._held.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy asks the copied features for its own changes."""
        return functools.partial(Patches, only_if=self.only_if), (self.model, *self._features)

    def _collect_changes(self) -> None:
        if self._fingerprint and not (self._follows_model and self._fingerprint.has_changed()):
            return
        self._changes, self._contexts, self._fingerprint = [], [], None
        for feature in self._features:
            feature(self)
        self._fingerprint = Fingerprint(self.model, of_tensors=False)


def wrap_for_good(layer: Module, wrapper: Wrapper) -> None:
    """Like `Patches.wrap`, for a layer whose weights have changed so that there is no way back."""
    attributes: Any = vars(layer)
    attributes["forward"] = WrappedCall(wrapper, getattr(layer, "forward"), False, None)  # noqa: B009


def is_wrapped(layer: Module, method: str = "forward") -> bool:
    """Whether polymp or a user has replaced the method on this very layer, and it matters.

    It does not for a transparent wrapper.
    """
    call = vars(layer).get(method)
    while isinstance(call, WrappedCall) and call.is_transparent:
        call = call.inner
    return call is not None and call != MethodType(getattr(type(layer), method), layer)


def unwrapped(method: Any) -> Any:
    """What a method was before polymp wrapped it."""
    while isinstance(method, WrappedCall):
        method = method.inner
    return method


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

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For `inspect.signature`, by which transformers decides what to pass."""
        return self.inner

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
