"""Changing how a model's layers run, and undoing that."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from types import MethodType
from typing import Any

from polymp.interfaces.types import Module, Tensor
from polymp.native.changes import (
    Change,
    Condition,
    ConvertedParameters,
    Converter,
    OverriddenAttribute,
    WrappedCall,
    WrappedMethod,
    Wrapper,
)
from polymp.native.walking import Slot, distinct_layers, owns_parameters, real_parameter_table
from polymp.registry import backend

# One for all owners, since two may change the same layer. A finalizer may take it again.
_LOCK = threading.RLock()


class Patches:
    """The one owner of the changes that some features make to a model.

    A feature is a function that declares its changes through `wrap`, `convert_parameters`,
    `override` and `hold`. It is asked once, and again only if the model's layers change. A later
    feature's wrapper runs around an earlier one's.

    The changes are in force inside `with patches:`, which may nest and may be entered from
    several threads. Outside it the model is exactly as its user made it, so that it can be
    called in fp32, copied, pickled or exported between two steps.

    Where `only_if` returns False, as it may for one thread, wrappers and converters do nothing.
    """

    def __init__(
        self, model: Module, *features: Callable[[Patches], None], only_if: Condition | None = None
    ) -> None:
        self.model, self._features, self.only_if = model, features, only_if
        self._changes: list[Change] = []
        self._contexts: list[Callable[[], contextlib.AbstractContextManager[object]]] = []
        self._held = contextlib.ExitStack()
        self._layers: list[Module] = []
        self._structure: list[object] = []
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
        now = _structure_of(self._layers)
        if (
            now
            and len(now) == len(self._structure)
            and all(map(operator.is_, now, self._structure))
        ):
            return
        self._changes, self._contexts, self._layers = [], [], []
        for feature in self._features:
            feature(self)
        self._layers = distinct_layers(self.model)
        self._structure = _structure_of(self._layers)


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
        found += real_parameter_table(layer)
    return found
