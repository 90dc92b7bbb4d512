"""Activation checkpointing: choosing the layers, and running them again exactly as before."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from polymp.distributed.randomness import RandomStreams
from polymp.errors import SetupError
from polymp.interfaces.precision import LayerChoice
from polymp.interfaces.types import Module
from polymp.native import selecting, walking
from polymp.native.patching import Patches, substituted
from polymp.native.roles import Roles, author_of
from polymp.native.snapshot import Snapshot
from polymp.numerics.policy import active_policy, precision_context
from polymp.registry import backend


def layers_to_recompute(
    roles: Roles, recompute: bool | LayerChoice | Iterable[LayerChoice]
) -> dict[str, Module]:
    """The layers that the trainer's `recompute` argument means, by name."""
    if isinstance(recompute, bool):
        if not recompute:
            return {}
        if not roles.blocks:
            raise SetupError(
                f"recompute is True, but {type(roles.model).__name__} has no repeated blocks. "
                "Give it a recompute_layers() method, or pass a layer class or a name pattern."
            )
        recompute = roles.blocks
    return outermost_layers(roles.model, recompute, "recompute")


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
    state, the buffers, the attributes and the arguments' contents of the first.
    """

    def __init__(self, chosen: Mapping[str, Module], streams: RandomStreams) -> None:
        self._layers, self._random = list(chosen.values()), streams

    def patch(self, patches: Patches) -> None:
        inherited = vars(backend().modules.base())  # such as the tables of hooks
        for layer in self._layers:
            layers = walking.distinct_layers(layer)
            own_code = [vars(each) for each in layers if author_of(each) == "user"]
            tables = [each[key] for each in own_code for key in inherited if key in each]
            buffers = walking.slots(layer, parameters=False)
            patches.wrap(layer, functools.partial(self._run, buffers, own_code, tables))

    def _run(
        self,
        buffers: list[walking.Slot],
        attributes: list[dict[str, Any]],
        tables: list[object],
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not backend().autograd.is_recording():
            return forward(*args, **kwargs)
        policy, random_state = active_policy(), self._random.snapshot()
        # The second call reads and changes copies, so that norm statistics advance only once.
        copies = [(slot, backend().tensors.clone(slot.tensor)) for slot in buffers]
        constants = [
            (table, key, backend().tensors.clone(value))
            for table in attributes
            for key, value in table.items()
            if backend().tensors.is_tensor(value) and not backend().autograd.requires_grad(value)
        ]
        # A layer may add to an argument, as those of transformers do to their key-value cache.
        python = Snapshot(False, tables, arguments=(args, kwargs), attributes=attributes)
        has_run = False

        def run() -> Any:
            nonlocal has_run
            if not has_run:
                has_run = True
                return forward(*args, **kwargs)
            with (
                precision_context(policy),
                self._random.rewound(random_state),
                python.rewound(),
                substituted(copies),
            ):
                for table, key, copy in constants:
                    table[key] = copy
                return forward(*args, **kwargs)

        return backend().autograd.recompute(run)
