"""The graph's variables, which share their memory with the model's own tensors.

A graph holds these rather than the model. It would wrap the model's layers in proxies, which
bypass their hooks and polymp's precision casts.
"""

from __future__ import annotations

import re
from typing import Any

import oneflow as flow

from polymp import layers
from polymp.training.job import Job
from polymp_oneflow.graph.layout import Layout
from polymp_oneflow.tensors import detached

_BATCH_COUNTER = "num_batches_tracked"


class Variables:
    def __init__(self, job: Job, layout: Layout) -> None:
        self._layout = layout
        self.slots = layers.slots(job.model)
        self.holder = flow.nn.Module()
        self._keys: dict[int, str] = {}
        trainable = {id(weight.tensor) for weight in job.weights}
        for slot in layers.distinct(self.slots):
            if slot.key != _BATCH_COUNTER:
                self._adopt(slot, id(slot.tensor) in trainable)

    def of(self, tensor: Any) -> flow.Tensor:
        """The variable behind one of the model's tensors."""
        return getattr(self.holder, self._keys[id(tensor)])

    def traced(self, proxy: Any) -> list[tuple[layers.Slot, flow.Tensor | None]]:
        """What belongs in each of the model's slots while a graph traces it through `proxy`."""
        # A graph drops the in-place add to a batch counter, so `count_batches` does it instead.
        return [
            (slot, getattr(proxy, key) if (key := self._keys.get(id(slot.tensor))) else None)
            for slot in self.slots
        ]

    def count_batches(self, passes: int) -> None:
        for slot in layers.distinct(self.slots):
            if slot.key == _BATCH_COUNTER and slot.owner.training:
                counter: flow.Tensor = slot.tensor
                counter.add_(passes)

    def _adopt(self, slot: layers.Slot, trainable: bool) -> None:
        own: flow.Tensor = slot.tensor
        key = self._keys[id(own)] = f"{len(self._keys)}_" + re.sub(
            r"\W", "_", slot.name, flags=re.A
        )
        sbp = self._layout.sbp(tp_dim=slot.split.dim if slot.split else None)
        variable = self._layout.spread(detached(own).contiguous(), sbp)
        own.data = variable.to_local() if variable.is_global else variable
        if trainable:
            self.holder.register_parameter(key, flow.nn.Parameter(variable))
        else:
            self.holder.register_buffer(key, variable)
