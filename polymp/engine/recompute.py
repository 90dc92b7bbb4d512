"""Activation checkpointing: choosing the layers, and replaying them faithfully."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from polymp.distributed.randomness import RandomStreams
from polymp.errors import SetupError
from polymp.interfaces.precision import LayerChoice
from polymp.interfaces.types import Module
from polymp.native import patching, selecting, walking
from polymp.numerics.policy import active_policy, precision_context
from polymp.registry import backend


def choose_layers(
    model: Module, recompute: bool | LayerChoice | Iterable[LayerChoice]
) -> dict[str, Module]:
    """By name. A layer inside a chosen one is recomputed with it, and not listed."""
    if recompute is False:
        return {}
    if recompute is True:
        if not hasattr(model, "recompute_layers"):
            raise SetupError(
                f"recompute is True, but {type(model).__name__} has no recompute_layers() method. "
                "Give it one, or pass a layer class or a name pattern."
            )
        recompute = model.recompute_layers()
    chosen = selecting.select(model, recompute, "recompute")  # type: ignore[arg-type]
    for name, layer in chosen.items():
        if not walking.is_callable(layer):
            raise SetupError(f"recompute: {name} is a container, which never runs. Try {name}.*")
    if not chosen:
        raise SetupError("recompute names no layer.")
    inner = {id(each) for layer in chosen.values() for each in walking.distinct_layers(layer)[1:]}
    first_names = {id(layer): name for name, layer in reversed(chosen.items())}
    return {
        name: layer
        for name, layer in chosen.items()
        if id(layer) not in inner and first_names[id(layer)] == name
    }


class Recomputation:
    """The framework drops and replays the activations. This makes the replay equal the original."""

    def __init__(self, chosen: Mapping[str, Module], random: RandomStreams) -> None:
        self._random = random
        self._layers = [
            (layer, [slot for slot in walking.slots(layer) if not slot.is_parameter])
            for layer in chosen.values()
        ]

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer, buffers in self._layers:
                stack.enter_context(
                    patching.intercepted(layer, functools.partial(self._run, buffers))
                )
            yield

    def _run(
        self, buffers: list[walking.Slot], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        policy, random_state, clone = (
            active_policy(),
            self._random.snapshot(),
            backend().tensors.clone,
        )
        # The replay reads and changes copies, so that norm statistics advance only once.
        copies = [(slot, clone(slot.tensor)) for slot in buffers]
        has_run = False

        def run() -> Any:
            nonlocal has_run
            if not has_run:
                has_run = True
                return forward(*args, **kwargs)
            with (
                precision_context(policy),
                self._random.rewound(random_state),
                patching.substituted(copies),
            ):
                return forward(*args, **kwargs)

        return backend().autograd.recompute(run)
