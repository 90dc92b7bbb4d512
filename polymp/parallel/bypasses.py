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
from polymp.native.snapshot import Snapshot
from polymp.parallel.stages import Stages
from polymp.registry import backend
from polymp.support.listing import abridged


class Bypasses:
    def __init__(self, model: Module, stages: Stages, loss_fn: object) -> None:
        self._model, self._loss_fn, self._steps = model, loss_fn, 0
        slots = walking.distinct(slot for slot in stages.slots if slot.is_parameter)
        self._foreign = [slot for slot in slots if not stages.is_own(slot.tensor)]

    @contextlib.contextmanager
    def refusing(self, group: Collectives) -> Iterator[None]:
        """Enclose a step's passes, and then raise on every stage if the loss has missed a part."""
        self._steps += 1
        # Searching takes long, so it is done in steps 1, 2, 4 and so on.
        searches = self._steps.bit_count() == 1 and group.rank < group.size - 1
        before = {id(each): each for each in self._kept().values()} if searches else None
        yield
        fault = self._use_of_foreign_weights()
        if before is not None and (
            kept := [name for name, each in self._kept().items() if id(each) not in before]
        ):
            fault = (
                f"Pipeline stage {group.rank} keeps {abridged(kept, 3)} with a gradient history, "
                "but only what it returns reaches the loss. Return it, or detach it if the loss "
                "does not use it."
            )
        if fault := next(filter(None, all_gather_json(fault, group)), None):
            self._steps = 0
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
        """The computed tensors that the layers' attributes hold, or that `loss_fn` can reach."""
        layers, autograd = dict(walking.walk(self._model)), backend().autograd
        attributes = {name or "model": _attributes(layer) for name, layer in layers.items()}
        found = Snapshot(False, (), **attributes).tensors
        found += Snapshot(True, layers.values(), loss_fn=self._loss_fn).tensors
        return {n: x for n, x in found if autograd.requires_grad(x) and not autograd.is_leaf(x)}


def _attributes(layer: Module) -> dict[str, object]:
    """Without a recurrent layer's list of weights, or a weight that `weight_norm` computes."""
    weights = {
        "_flat_weights",
        *(k.rpartition("_")[0] for k in walking.real_parameter_table(layer)),
    }
    return {key: value for key, value in vars(layer).items() if key not in weights}
