"""Finding the parts of a loss that would have to pass between pipeline stages by another way.

Only a stage's outputs reach the next one, and only the last stage computes the loss.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from polymp.distributed.messages import all_gather_json
from polymp.errors import SetupError
from polymp.interfaces.collectives import Collectives
from polymp.interfaces.types import Module, Tensor
from polymp.native import walking
from polymp.native.snapshot import PLAIN_TYPES, Snapshot
from polymp.parallel.stages import Stages
from polymp.registry import backend
from polymp.support.listing import abridged


class Bypasses:
    def __init__(self, model: Module, stages: Stages, loss_fn: object) -> None:
        self._model, self._loss_fn = model, loss_fn
        slots = walking.distinct(slot for slot in stages.slots if slot.is_parameter)
        self._foreign = [slot for slot in slots if not stages.is_own(slot.tensor)]

    @contextlib.contextmanager
    def refusing(self, group: Collectives) -> Iterator[None]:
        """Enclose a step's passes, and then raise on every stage if the loss has missed a part."""
        searches = group.rank < group.size - 1
        before = {id(each): each for each in self._kept().values()} if searches else None
        yield
        fault = self._use_of_foreign_weights()
        if before is not None and (
            kept := [name for name, each in self._kept().items() if id(each) not in before]
        ):
            fault = (
                f"Pipeline stage {group.rank} keeps {abridged(kept, 3)}, but only what it returns "
                "reaches the loss. Return it or, if the loss does not use it, detach it and keep "
                "it out of loss_fn's reach."
            )
        if fault := next(filter(None, all_gather_json(fault, group)), None):
            raise SetupError(fault)

    def _use_of_foreign_weights(self) -> str | None:
        autograd = backend().autograd
        if not (used := [s for s in self._foreign if autograd.grad(s.tensor) is not None]):
            return None
        for slot in used:
            autograd.set_grad(slot.tensor, None)
        return (
            f"The loss reads {abridged([slot.name for slot in used], 3)}, which another pipeline "
            "stage holds. For a penalty on the weights, use the optimizer's weight_decay."
        )

    def _kept(self) -> dict[str, Tensor]:
        """The tensors that `loss_fn` can reach, and attributes that have a gradient history."""
        layers, autograd = dict(walking.walk(self._model)), backend().autograd
        loss = Snapshot(True, layers.values(), loss_fn=self._loss_fn)
        held = {
            f"{name or 'model'}.{key}": value
            for name, layer in layers.items()
            for key, value in _attributes(layer).items()
        }
        read = {name: x for name, x in held.items() if name.rpartition(".")[2] in loss.names}
        computed = [
            (name, each)
            for name, each in Snapshot(False, (), **held).tensors
            if autograd.requires_grad(each) and not autograd.is_leaf(each)
        ]
        return dict([*computed, *Snapshot(False, (), **read).tensors, *loss.tensors])


def _attributes(layer: Module) -> dict[str, object]:
    """Without the framework's tables, most of which are empty, and what it makes of weights.

    That is a recurrent layer's list of them, or the one that `weight_norm` computes.
    """
    modules = backend().modules
    weights = (key.rpartition("_")[0] for key in walking.real_parameter_table(layer))
    skipped = {"_flat_weights", "_parameters", "_buffers", *weights}
    return {
        key: value
        for key, value in {**vars(layer), **modules.buffers(layer)}.items()
        if not (
            isinstance(value, PLAIN_TYPES) or key in skipped or value is modules.children(layer)
        )
        and not (isinstance(value, (dict, set)) and not value)
    }
