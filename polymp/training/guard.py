"""Refusing to use a model directly while a trainer has sharded its weights."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from polymp.interfaces.types import Module
from polymp.native import walking
from polymp.registry import backend

_LOAD = "Load weights before making the Trainer, or use trainer.load."
_ADVICE = {
    "forward": "Use trainer.predict, or call the copy that trainer.whole_model() gives.",
    "state_dict": "Use trainer.state_dict(), or the copy that trainer.whole_model() gives.",
    "load_state_dict": _LOAD,
    "set_state_dict": _LOAD,
}


class ShardGuard:
    """Between a trainer's calls, makes the methods raise that would take shards for weights."""

    def __init__(self, model: Module, may_shard: bool) -> None:
        self._model, self._may_shard = model, may_shard
        self._refusals: list[_Refusal] = []

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Enclose whatever may use or shard the weights."""
        while self._refusals:
            self._refusals.pop().lift()
        try:
            yield
        finally:
            if self._may_shard:
                self._protect(self._model, {})

    def _protect(self, layer: Module, seen: dict[int, bool]) -> bool:
        """Guard each layer that has a shard somewhere inside, and tell whether this one does."""
        if id(layer) not in seen:
            children = backend().modules.children(layer).values()
            inside = [self._protect(child, seen) for child in children if child is not None]
            seen[id(layer)] = walking.is_sharded(layer) or any(inside)
            if seen[id(layer)]:
                methods = (name for name in _ADVICE if hasattr(type(layer), name))
                self._refusals += [_Refusal(layer, name) for name in methods]
        return seen[id(layer)]


class _Refusal:
    """Takes the place of one method of a layer, until it is lifted."""

    def __init__(self, layer: Module, method: str) -> None:
        self._layer, self._method, self._is_lifted = layer, method, False
        self._replaced = vars(layer).get(method)
        self.__wrapped__ = getattr(layer, method)  # transformers inspects the signature
        vars(layer)[method] = self

    def lift(self) -> None:
        self._is_lifted, attributes = True, vars(self._layer)
        if attributes.get(self._method) is not self:
            return  # the user has wrapped it meanwhile, and their wrapper still calls this
        if self._replaced is None:
            del attributes[self._method]
        else:
            attributes[self._method] = self._replaced

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_lifted:
            walking.refuse_sharded(_ADVICE[self._method])
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._is_lifted:
            walking.refuse_sharded("To copy or pickle it, start from trainer.whole_model().")
        return functools.partial, (self.__wrapped__,)
