"""Marking in an exported graph where each call of a layer begins and ends.

Export notes which layer an operator belongs to, but not what the layer was given or returned, nor
under which names. Hooks therefore put an operator without effect at both ends of each call.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from polymp.porting.capture.example import named_arguments, tensors_in
from polymp.porting.capture.refusals import HostGenerators, layer_label


@torch.library.custom_op("polymp::mark", mutates_args=())
def _mark(tensors: list[torch.Tensor], number: int) -> None:
    pass


_mark.register_fake(lambda tensors, number: None)
MARK = torch.fx.node.has_side_effect(torch.ops.polymp.mark.default)


@dataclass(frozen=True)
class Mark:
    layer: torch.nn.Module
    is_start: bool
    labels: tuple[str, ...] = ()
    """At the start, the name of each tensor among the arguments."""


class Marks:
    """The marks of one export, which the graph refers to by their position in `placed`."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._names = {layer: name for name, layer in model.named_modules()}
        self.placed: list[Mark] = []
        self._running: list[torch.nn.Module] = []
        self._generators = HostGenerators()

    @property
    def running(self) -> str:
        """The innermost layer that has started and not ended, for messages."""
        layer = self._running[-1] if self._running else self._model
        return layer_label(self._names[layer], layer)

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        """The hooks go around the user's own, whose effect thus becomes part of the layer."""
        self._generators = HostGenerators()  # export itself may have drawn by now
        with contextlib.ExitStack() as hooks:
            for layer in list(self._names)[1:]:
                # If any layer is shared, export hands hooks a proxy instead of their layer.
                start, end = (functools.partial(hook, layer) for hook in (self._start, self._end))
                first = layer.register_forward_pre_hook(start, prepend=True, with_kwargs=True)
                hooks.enter_context(first)
                hooks.enter_context(layer.register_forward_hook(end))
            yield
        self._generators.check(self.running)

    def _start(self, layer: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._generators.check(self.running)
        self._running.append(layer)
        try:
            named = named_arguments(layer.forward, args, kwargs)
        except (TypeError, ValueError):  # a hook of the user's may yet change the arguments
            named = {"x": args, **kwargs}
        labelled = [(key, tensor) for key, value in named.items() for tensor in tensors_in(value)]
        self._place(Mark(layer, True, tuple(key for key, _ in labelled)), [x for _, x in labelled])

    def _end(self, layer: Any, _: Any, args: tuple[Any, ...], result: Any) -> Any:
        self._generators.check(self.running)
        self._running.pop()
        if torch.is_tensor(result) and any(result is each for each in args):
            result = torch.ops.aten.alias(result)  # or the call would leave no trace
        self._place(Mark(layer, False), tensors_in(result))
        return result

    def _place(self, mark: Mark, tensors: list[torch.Tensor]) -> None:
        MARK(tensors, len(self.placed))
        self.placed.append(mark)
