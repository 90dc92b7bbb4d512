"""A framework's own optimizer in a trainer: where it may run, and who holds its state."""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from polymp.distributed.mesh import Mesh
from polymp.errors import SetupError
from polymp.native import walking
from polymp.optim.native import OtherAlgorithmError, adapter_class
from polymp.optim.weight_groups import WeightGroup
from polymp.registry import backend


class AdoptedOptimizer:
    """Follows an optimizer that the user keeps, and may change or schedule between steps.

    Either its own `step` runs, and it keeps its state; or polymp's equal algorithm runs by its
    settings, and the engine keeps the state.
    """

    def __init__(self, optimizer: Any, mesh: Mesh, zero: int) -> None:
        adapter, kind = adapter_class(), type(optimizer)
        if not adapter or not isinstance(optimizer, adapter.base):
            own = f", or an optimizer of the {backend().name} backend" if adapter else ""
            raise SetupError(
                f"optimizer is a {kind.__name__}; it must be polymp.AdamW() or polymp.SGD(){own}."
            )
        try:
            inspect.signature(kind.step).bind(optimizer)
        except TypeError:
            raise SetupError(
                f"{kind.__name__}.step needs an argument, such as a closure that finds the loss "
                "again, which a trainer cannot give. Write the loop with polymp.PrecisionWrapper."
            ) from None
        self.adapter, self.name = adapter(optimizer), kind.__name__
        if self.adapter.needs_sparse_gradients():
            raise SetupError(
                f"This {self.name} updates only the rows of a sparse gradient, but a trainer's "
                "gradients are dense. Use an optimizer for dense ones, such as plain Adam."
            )
        self._mesh, self._zero = mesh, zero if mesh.dp_size > 1 else 0
        self._known: set[int] = set()
        self._first_settings = self.settings()
        self._state_is_lost = self._is_emptied
        self._has_stepped_itself = False
        self.own_steps = 0
        """How often its own `step` has run in this trainer."""
        self.other_algorithm: str | None = None
        """Why polymp's algorithm cannot stand in for it, if that is so."""

    def __repr__(self) -> str:
        return f"{self.name} over {len(self.adapter.parameters())} parameters"

    @property
    def sees_whole_model(self) -> bool:
        """Whether this rank has every weight and gradient whole, as in a plain loop."""
        return not self._zero and self._mesh.dp_size == self._mesh.world_size

    def follow(self, parameters: Sequence[walking.Slot]) -> None:
        """Take note of which parameters the model has."""
        self._known = {id(slot.tensor) for slot in parameters}

    def read(self) -> list[WeightGroup]:
        """Its next update in polymp's terms, or no groups if it must and may run by itself."""
        self._check_parameters()
        try:
            groups, self.other_algorithm = self.adapter.groups(), None
        except OtherAlgorithmError as reason:
            groups, self.other_algorithm = [], str(reason)
            self._check_layout()
        return groups

    def begin_step(self, factor: float) -> float:
        """Return its rate, before the schedule's factor; NaN if it has none."""
        if self._state_is_lost and not self.adapter.has_state():
            raise SetupError(
                f"The state of this {self.name} is with an earlier Trainer. Save that one and load "
                "the checkpoint here, or make a new optimizer."
            )
        self._state_is_lost = self._has_stepped_itself = False
        rate = self.adapter.rate()
        if rate is None and factor != 1:
            raise SetupError(f"schedule has no effect, since this {self.name} has no rate.")
        return float("nan") if rate is None else rate

    def step(self, factor: float) -> None:
        """Run its own update."""
        self._has_stepped_itself = True
        self.own_steps += 1
        self.adapter.step(factor)

    def end_step(self, updated: bool) -> None:
        self.adapter.note_step()
        if updated and not self._has_stepped_itself:
            self.note_state(is_in_engine=True)
            self.adapter.set_shared_count((self.adapter.shared_count or 0) + 1)

    def note_state(self, is_in_engine: bool) -> None:
        """While an engine holds the state, `state_dict()` refuses rather than leave it out."""
        self._state_is_lost = False
        if is_in_engine:
            self.adapter.optimizer.state_dict = _refuse_state_dict
        elif self._is_emptied:
            del self.adapter.optimizer.state_dict

    def settings(self) -> list[dict[str, Any]]:
        """Those of its groups' settings that JSON can hold, as JSON gives them back."""
        return [
            {key: plain for key, value in group.items() if (plain := _plain(value)) is not None}
            for group in self.adapter.settings()
        ]

    def change_settings(self, wanted: Iterable[Mapping[str, Any]]) -> None:
        """The inverse of `settings`. Equal values are left alone, and so keep their types."""
        differing = [
            {key: value for key, value in group.items() if value != present.get(key)}
            for group, present in zip(wanted, self.settings(), strict=True)
        ]
        self.adapter.set_settings(differing)

    def changed_settings(self) -> list[list[str]]:
        """For each group, the settings that are state of the run, as a scheduled rate is."""
        present = self.settings()
        self._first_settings += present[len(self._first_settings) :]
        return [
            [key for key in now if now[key] != first.get(key) or _is_scheduled(key, now)]
            for now, first in zip(present, self._first_settings, strict=False)
        ]

    @property
    def _is_emptied(self) -> bool:
        return vars(self.adapter.optimizer).get("state_dict") is _refuse_state_dict

    def _check_parameters(self) -> None:
        strangers = [each for each in self.adapter.parameters() if id(each) not in self._known]
        if trainable := list(filter(backend().autograd.requires_grad, strangers)):
            raise SetupError(
                f"{self.name} has {len(trainable)} trainable tensors that are no parameters of the "
                f"model, the first of shape {tuple(trainable[0].shape)}. Make the optimizer after "
                "polymp.parallelize and other changes to the model, and keep all that trains in "
                "the model."
            )

    def _check_layout(self) -> None:
        mesh, adapter = self._mesh, self.adapter
        by_element, by_parameter = adapter.is_elementwise(), adapter.is_by_parameter()
        if self._zero:
            layout = f"zero={self._zero}"
        elif mesh.tp_size > 1 and not by_element:
            layout = "tensor parallel"
        elif mesh.pp_size > 1 and not by_parameter:
            layout = "pipeline parallel"
        elif self._is_emptied and not self._state_is_lost:
            raise SetupError(
                f"The trainer holds the state of {self.name}, but can no longer stand in for it: "
                f"{self.other_algorithm}. Make that change before the first step."
            )
        else:
            return
        working = ["data", *["tensor"] * by_element, *["pipeline"] * by_parameter]
        raise SetupError(
            f"{self.name} cannot run under {layout}, where a rank has only a part of the weights "
            f"or gradients, and polymp cannot stand in for it: {self.other_algorithm}. It runs as "
            f"it is on one rank, and with zero=0 under {' or '.join(working)} parallel. The "
            "framework's plain AdamW and SGD run under any layout."
        )


def _refuse_state_dict() -> NoReturn:
    raise SetupError(
        "A Trainer holds this optimizer's state, in shards or in a compiled step. Save it with "
        "trainer.save()."
    )


def _is_scheduled(key: str, group: Mapping[str, Any]) -> bool:
    """A scheduler marks the groups that it drives. It may have run before the trainer was made."""
    return key == "lr" and "initial_lr" in group


def _plain(value: Any) -> Any:
    """The value as JSON gives it back, or None if JSON cannot hold it."""
    if type(value) in (bool, int, float, str):
        return value
    try:
        return json.loads(json.dumps(value, default=float))
    except (TypeError, ValueError, RuntimeError):
        return None
