"""Building a model without memory for its weights."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from polymp import registry
from polymp.errors import SetupError
from polymp.interfaces.types import Module
from polymp.native import placeholders, walking
from polymp.native.arrays import tensor
from polymp.registry import backend

_layers: ContextVar[list[Module] | None] = ContextVar("polymp_deferred_layers", default=None)


@contextlib.contextmanager
def deferred_weights() -> Iterator[None]:
    """Build a model whose weights take no memory until a `Trainer` has sharded them.

    Each rank then fills only its own part, with the values that the model would have had. Those
    come from the seed, or from `load_weights` or `load_llama`. It defers the float32 weights of
    `polymp.nn` layers on every backend, and on PyTorch those of its own layers too.

    Raises:
        SetupError: Such a weight is used before it is filled.

    Example:
        >>> with polymp.deferred_weights():
        ...     model = nn.Linear(2, 3)
        >>> trainer = polymp.Trainer(model, lambda model, x: ops.mean(model(x)), zero=3)
        >>> tuple(trainer.state_dict()["weight"].shape)
        (3, 2)
    """
    native, layers = registry.selected().weight_deferral, list[Module]()
    backend()
    token = _layers.set(layers)
    try:
        with pkgutil.resolve_name(native)() if native else contextlib.nullcontext():
            yield
    finally:
        _layers.reset(token)
    for layer in layers:
        check_untouched(layer)
        guard(layer)


def is_deferring() -> bool:
    return _layers.get() is not None


def note(layer: Module) -> None:
    """Tell a surrounding `deferred_weights` of a layer that may get placeholders."""
    if (layers := _layers.get()) is not None:
        layers.append(layer)


def unfilled(model: Module) -> list[walking.Slot]:
    return [s for s in walking.parameter_slots(model) if placeholders.of(s.tensor) is not None]


def check_filled(model: Module) -> None:
    for slot in unfilled(model):
        placeholders.check_filled(slot.tensor, slot.name)


def check_untouched(model: Module) -> None:
    """Refuse a model whose placeholders something has read zeros from, or written to in vain."""
    for slot in walking.parameter_slots(model):
        if (memory := placeholders.of(slot.tensor)) is not None and memory.is_touched():
            raise SetupError(
                f"{slot.name} of a {type(model).__name__} has been read or written too early. "
                f"{placeholders.ADVICE} Or build that layer outside deferred_weights()."
            )


def move_filled_(model: Module, device: str) -> None:
    """Move a model to a device, except for its placeholders."""
    tensors, waiting = backend().tensors, {id(slot.tensor) for slot in unfilled(model)}
    if not waiting:
        walking.move_(model, device)
        return
    check_untouched(model)
    for slot in walking.distinct(walking.slots(model)):
        if id(slot.tensor) not in waiting and not tensors.is_on(slot.tensor, device):
            tensors.set_storage_(slot.tensor, tensor(slot.tensor, device=device))


def guard(layer: Module) -> None:
    """Make a layer with placeholders refuse to run, or to hand them out, until they are filled."""
    for method in _guarded_methods() if unfilled(layer) else ():
        if not isinstance(vars(layer).get(method), _Guard):
            vars(layer)[method] = _Guard(layer, method)


def unguard(layer: Module) -> None:
    for method in _guarded_methods():
        if isinstance(found := vars(layer).get(method), _Guard):
            del vars(layer)[method]
            vars(layer).update(found.replaced)


def _guarded_methods() -> tuple[str, str]:
    return "forward", backend().modules.state_reader


class _Guard:
    def __init__(self, layer: Module, method: str) -> None:
        self._layer = layer
        self.replaced = {method: vars(layer)[method]} if method in vars(layer) else {}
        self.__wrapped__: Callable[..., Any] = getattr(layer, method)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._check()
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        self._check()
        return functools.partial, (self.__wrapped__,)

    def _check(self) -> None:
        for slot in unfilled(self._layer):
            name = f"The {slot.name} of a {type(self._layer).__name__}"
            placeholders.check_filled(slot.tensor, name)
