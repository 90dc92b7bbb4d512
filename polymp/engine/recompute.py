"""Activation checkpointing: choosing the layers, and running them again exactly as before."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from polymp.distributed.randomness import RandomStreams
from polymp.errors import SetupError
from polymp.interfaces.modules import ModelMethods
from polymp.interfaces.precision import LayerChoice
from polymp.interfaces.types import Module
from polymp.native import selecting, walking
from polymp.native.patching import Patches, substituted
from polymp.numerics.policy import active_policy, precision_context
from polymp.registry import backend
from polymp.support.rewinding import Contents


def layers_to_recompute(
    model: Module, recompute: bool | LayerChoice | Iterable[LayerChoice]
) -> dict[str, Module]:
    """The layers that the trainer's `recompute` argument means, by name."""
    if isinstance(recompute, bool):
        if not recompute:
            return {}
        if not (declared := ModelMethods.of(model).recompute_layers):
            raise SetupError(
                f"recompute is True, but {type(model).__name__} has no recompute_layers() method. "
                "Give it one, or pass a layer class or a name pattern."
            )
        recompute = declared()
    return outermost_layers(model, recompute, "recompute")


def outermost_layers(
    model: Module, choices: LayerChoice | Iterable[LayerChoice], setting: str
) -> dict[str, Module]:
    """The chosen layers by name, each once, without those that lie inside another chosen one."""
    chosen = selecting.select(model, choices, setting)
    for name, layer in chosen.items():
        if not walking.is_callable(layer):
            raise SetupError(f"{setting}: {name} is a container, which never runs. Try {name}.*")
    if not chosen:
        raise SetupError(f"{setting} names no layer.")
    inner = {id(each) for layer in chosen.values() for each in walking.distinct_layers(layer)[1:]}
    first_names = {id(layer): name for name, layer in reversed(chosen.items())}
    return {
        name: layer
        for name, layer in chosen.items()
        if id(layer) not in inner and first_names[id(layer)] == name
    }


class Recomputation:
    """The engine's part that frees the chosen layers' activations until the backward pass.

    The framework calls each layer a second time. This gives that call the precision, the random
    state, the buffers and the arguments' contents of the first.
    """

    def __init__(self, chosen: Mapping[str, Module], streams: RandomStreams) -> None:
        self._layers, self._random = list(chosen.values()), streams

    def patch(self, patches: Patches) -> None:
        for layer in self._layers:
            buffers = walking.slots(layer, parameters=False)
            patches.wrap(layer, functools.partial(self._run, buffers))

    def _run(
        self, buffers: list[walking.Slot], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if not backend().autograd.is_recording():
            return forward(*args, **kwargs)
        policy, random_state = active_policy(), self._random.snapshot()
        # The second call reads and changes copies, so that norm statistics advance only once.
        copies = [(slot, backend().tensors.clone(slot.tensor)) for slot in buffers]
        # A layer may add to an argument, as those of transformers do to their key-value cache.
        arguments = Contents((args, kwargs), backend().tensors.is_tensor)
        python_state = _python_random_state()
        has_run = False

        def run() -> Any:
            nonlocal has_run
            if not has_run:
                has_run = True
                return forward(*args, **kwargs)
            with (
                precision_context(policy),
                self._random.rewound(random_state),
                _python_random_rewound(python_state),
                substituted(copies),
                arguments.rewound(),
            ):
                return forward(*args, **kwargs)

        return backend().autograd.recompute(run)


def _python_random_state() -> tuple[Any, Any]:
    """The state of Python's and NumPy's global generators, from which layer drop often draws."""
    return random.getstate(), np.random.get_state()  # noqa: NPY002


@contextlib.contextmanager
def _python_random_rewound(state: tuple[Any, Any]) -> Iterator[None]:
    def restore(python: Any, numpy: Any) -> None:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002

    present = _python_random_state()
    restore(*state)
    try:
        yield
    finally:
        restore(*present)
