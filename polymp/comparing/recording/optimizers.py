"""Reading an optimizer's settings for a trace, in terms that are the same on every backend."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from polymp.comparing.trace import ALGORITHM, RATE, Settings
from polymp.errors import SetupError
from polymp.optim.native import NativeOptimizer, OtherAlgorithmError, adapter_class
from polymp.optim.optimizers import SGD, AdamW
from polymp.optim.weight_groups import WeightGroup
from polymp.weights.entries import ModelEntry

ByTensor = dict[int, Settings]
"""Each parameter's settings, by its `id`."""


def of_groups(groups: Iterable[WeightGroup]) -> ByTensor:
    return {id(each): _settings(group) for group in groups for each in group.parameters}


def of_other_algorithm(adapter: NativeOptimizer, factor: float = 1.0) -> ByTensor:
    """Of an optimizer that is neither Adam nor SGD, only a single rate is known."""
    rate = adapter.rate() if len(adapter.settings()) == 1 else None
    return (
        {} if rate is None else {id(each): {RATE: rate * factor} for each in adapter.parameters()}
    )


def by_name(settings: ByTensor, names: Mapping[int, Sequence[ModelEntry]]) -> dict[str, Settings]:
    return {names[key][0].name: each for key, each in settings.items() if key in names}


def _settings(group: WeightGroup) -> Settings:
    """Clipping is left out, since one script may do by hand what the other's optimizer does."""
    rule = group.algorithm
    own: dict[str, float | str]
    if isinstance(rule, SGD):
        own = {ALGORITHM: "SGD", "momentum": rule.momentum, "Nesterov flag": float(rule.nesterov)}
    else:
        assert isinstance(rule, AdamW)
        own = {ALGORITHM: "Adam", "beta1": rule.betas[0], "beta2": rule.betas[1]}
        own["epsilon"] = rule.eps
    penalties = {"L1 penalty": group.l1, "L2 penalty": group.l2}
    return {**own, RATE: group.lr, "weight decay": group.weight_decay, **penalties}


class LoopOptimizers:
    """Reads the settings of a hand-written loop's optimizers, at the moment of their `step`.

    The script does not name them, so they are looked up among the live objects: in the first step,
    and again if they stop stepping.
    """

    def __init__(self) -> None:
        self._known: list[Any] | None = None
        self._idle_steps = 0
        """How many steps in a row none of them has updated the model."""
        self._settings: ByTensor = {}
        self._watching = contextlib.ExitStack()

    def watch(self) -> None:
        """Wait for each optimizer's next step."""
        if (self._known is None or self._idle_steps == 1) and (adapter := adapter_class()):
            live = gc.get_objects()
            kinds = {kind for kind in set(map(type, live)) if adapter.base in kind.__mro__}
            self._known = [each for each in live if type(each) in kinds]
        for optimizer in self._known or ():
            self._wrap_step(optimizer)

    def collect(self, parameters: Iterable[int]) -> ByTensor:
        """Stop waiting, and return what was read of the parameters with these `id`s."""
        self._watching.close()
        found, self._settings = self._settings, {}
        own = {key: found[key] for key in parameters if key in found}
        self._idle_steps = 0 if own else self._idle_steps + 1
        return own

    def _wrap_step(self, optimizer: Any) -> None:
        attributes, step = vars(optimizer), optimizer.step
        own = {"step": step} if "step" in attributes else {}

        def unwrap() -> None:
            if attributes.get("step") is reading_step:
                del attributes["step"]
                attributes.update(own)

        @functools.wraps(step)
        def reading_step(*args: Any, **kwargs: Any) -> Any:
            unwrap()  # or the optimizer would count as one with a step of its own
            self._read(optimizer)
            return step(*args, **kwargs)

        attributes["step"] = reading_step
        self._watching.callback(unwrap)

    def _read(self, optimizer: Any) -> None:
        kind = adapter_class()
        assert kind is not None
        adapter = kind(optimizer)
        try:
            self._settings |= of_groups(adapter.groups())
        except (OtherAlgorithmError, SetupError):
            self._settings |= of_other_algorithm(adapter)
