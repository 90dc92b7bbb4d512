"""The state of Paddle's own optimizers, which Paddle calls accumulators.

The public `set_state_dict` cannot add or remove one. It goes by names that Paddle numbers through
within a process, so that they differ in a second model or optimizer.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from polymp.optim.optimizers import AdamW
from polymp.optim.weight_groups import OptimizerState, WeightGroup

_KINDS = {"exp_avg": "moment1", "exp_avg_sq": "moment2", "momentum_buffer": "velocity"}
_POWERS = "beta1_pow_acc", "beta2_pow_acc"
_SMALLEST_POWER = 1e-30


class Accumulators:
    """An optimizer's accumulators, by parameter and by kind, such as "moment1"."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._prefix = f"{optimizer._name}_" if getattr(optimizer, "_name", None) else ""

    def exist(self) -> bool:
        return any((*self._optimizer._accumulators.values(), self._optimizer._accumulators_holder))

    def by_index(self, parameters: Sequence[Any]) -> dict[int, dict[str, Any]]:
        """The accumulators of each of these parameters that has any, by its place in the list."""
        indices = {parameter.name: index for index, parameter in enumerate(parameters)}
        found = [
            (name, kind, value)
            for kind, table in self._optimizer._accumulators.items()
            for name, value in table.items()
        ]
        # What `set_state_dict` was given waits there for the first step, as NAME_KIND_NUMBER.
        for key, value in self._optimizer._accumulators_holder.items():
            name = key
            while name and name not in indices:
                name = name.rpartition("_")[0]
            found.append((name, key[len(name) + 1 :].rpartition("_")[0], paddle.to_tensor(value)))
        state: dict[int, dict[str, Any]] = {}
        for name, kind, value in found:
            if name in indices:
                state.setdefault(indices[name], {}).setdefault(
                    kind.removeprefix(self._prefix), value
                )
        return state

    def replace(self, state: Mapping[int, Mapping[str, Any]], parameters: Sequence[Any]) -> None:
        """The inverse of `by_index`. Parameters that `state` lacks start afresh."""
        optimizer, held = self._optimizer, self.by_index(parameters)
        optimizer._accumulators.clear()
        optimizer._accumulators_holder = {}
        optimizer._already_create_accumulator.clear()
        for index, accumulators in state.items():
            for kind, value in accumulators.items():
                if (old := held.get(index, {}).get(kind)) is not None:
                    value = paddle.assign(
                        value, old
                    )  # `use_multi_tensor` has lists of the old ones
                self._put(parameters[index], kind, value)

    def states(
        self, groups: Iterable[WeightGroup], moments: Sequence[str]
    ) -> dict[int, OptimizerState]:
        members = [(parameter, group) for group in groups for parameter in group.parameters]
        found = {}
        for index, own in self.by_index([parameter for parameter, _ in members]).items():
            parameter, group = members[index]
            if moments and all(_KINDS[name] in own for name in moments):
                tensors = [own[_KINDS[name]] for name in moments]
                found[id(parameter)] = OptimizerState(tensors, _count(own, group))
        return found

    def set_states(
        self,
        groups: Iterable[WeightGroup],
        moments: Sequence[str],
        states: Mapping[int, OptimizerState],
    ) -> None:
        for group in groups:
            betas = group.algorithm.betas if isinstance(group.algorithm, AdamW) else ()
            for parameter in group.parameters:
                if state := states.get(id(parameter)):
                    for name, moment in zip(moments, state.moments, strict=False):
                        self._put(parameter, _KINDS[name], paddle.clone(moment))
                    for kind, beta in zip(_POWERS, betas, strict=False):
                        power = float(np.float32(beta)) ** (state.updates + 1)
                        self._put(parameter, kind, paddle.full([1], power, "float32", device="cpu"))

    def _put(self, parameter: Any, kind: str, value: Any) -> None:
        value.name = f"{parameter.name}_{self._prefix}{kind}_0"  # its key in `state_dict`
        self._optimizer._accumulators[self._prefix + kind][parameter.name] = value


def _count(accumulators: Mapping[str, Any], group: WeightGroup) -> int:
    """A weight's updates. Adam keeps only its betas to the power of one more, and SGD nothing."""
    if not isinstance(group.algorithm, AdamW) or not any(group.algorithm.betas):
        return 1
    beta, kind = max(zip(group.algorithm.betas, _POWERS, strict=True))
    # Once the power has vanished, any later count gives the same update.
    power = max(accumulators[kind].item(), _SMALLEST_POWER)
    return round(math.log(power) / math.log(np.float32(beta))) - 1
