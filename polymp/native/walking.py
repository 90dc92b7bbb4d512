"""Walking a native model: its layers, and the places where it keeps tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from polymp.errors import SetupError
from polymp.interfaces.modules import Table
from polymp.interfaces.tensor_parallel import Split
from polymp.interfaces.types import Module, Tensor
from polymp.registry import backend

_SHARDED = "is_sharded_by_trainer"


@dataclass(frozen=True, eq=False)
class Slot:
    """One place where a model keeps a tensor. A tied weight has several."""

    name: str
    owner: Module
    table: Table
    key: str
    is_parameter: bool
    persistent: bool

    @property
    def tensor(self) -> Tensor:
        tensor = self.table[self.key]
        assert tensor is not None
        return tensor

    @property
    def split(self) -> Split | None:
        """How tensor ranks divide it. The layer knows, since not every tensor takes attributes."""
        splits = vars(self.owner).get("splits")
        found = splits.get(self.key) if isinstance(splits, dict) else None
        return found if isinstance(found, Split) else None


def check_module(model: object) -> None:
    if not isinstance(model, backend().modules.base):
        kind = type(model)
        raise SetupError(
            f"The model is a {kind.__module__}.{kind.__qualname__}, not a module of the "
            f"{backend().name} backend. Set POLYMP_BACKEND to the model's framework."
        )


def mark_sharded(layer: Module) -> None:
    vars(layer)[_SHARDED] = True


def check_whole(model: Module, advice: str) -> None:
    if any(_SHARDED in vars(layer) for layer in distinct_layers(model)):
        raise SetupError(f"A Trainer has sharded this model's weights over the ranks. {advice}")


def walk(model: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    """Every layer by name, parents first. A shared layer comes once for each of its names."""
    yield prefix, model
    for key, child in backend().modules.children(model).items():
        if child is not None:
            yield from walk(child, _join(prefix, key))


def distinct_layers(model: Module) -> list[Module]:
    return list({id(layer): layer for _, layer in walk(model)}.values())


def first_names(model: Module) -> dict[str, Module]:
    """Every layer once, under the first of its names."""
    first: dict[int, tuple[str, Module]] = {}
    for name, layer in walk(model):
        first.setdefault(id(layer), (name, layer))
    return dict(first.values())


def owns_parameters(layer: Module) -> bool:
    return any(each is not None for each in _own_table(layer).values())


def is_callable(layer: Module) -> bool:
    """False for a list or a dict of layers."""
    inherited = getattr(backend().modules.base, "forward", None)
    return getattr(type(layer), "forward", inherited) is not inherited


def slots(model: Module, parameters: bool = True) -> list[Slot]:
    modules = backend().modules
    found = []
    for prefix, layer in walk(model):
        own = _own_table(layer)
        for table in (own, modules.buffers(layer)):
            for key, value in table.items():
                is_parameter = table is own and not modules.is_statistic(layer, key)
                if value is not None and (parameters or not is_parameter):
                    persistent = table is own or modules.is_persistent(layer, key)
                    name = _join(prefix, key)
                    found.append(Slot(name, layer, table, key, is_parameter, persistent))
    return found


def distinct(found: Iterable[Slot]) -> list[Slot]:
    """The first slot of each tensor."""
    first: dict[int, Slot] = {}
    for slot in found:
        first.setdefault(id(slot.tensor), slot)
    return list(first.values())


def parameter_slots(model: Module) -> list[Slot]:
    return distinct(slot for slot in slots(model) if slot.is_parameter)


def distinct_parameters(parameters: Iterable[Tensor]) -> list[Tensor]:
    is_tensor = backend().tensors.is_tensor
    given: list[Any] = (
        [parameters] if isinstance(parameters, backend().modules.base) else [*parameters]
    )
    for each in given:
        if not is_tensor(each):
            raise SetupError(
                f"Expected tensors of the {backend().name} backend, but got a "
                f"{type(each).__name__}. Pass model.parameters()."
            )
    return list({id(each): each for each in given}.values())


def device_of(model: Module) -> str | None:
    return next((backend().tensors.device(slot.tensor) for slot in slots(model)), None)


def move_(model: Module, device: str) -> None:
    """PyTorch and OneFlow build native layers on the CPU, whichever device a run uses."""
    if any(backend().tensors.device(slot.tensor) != device for slot in slots(model)):
        backend().modules.move_(model, device)


class TableView:
    """A stand-in for a layer's parameter table, through which the walk must see."""

    original: Table


def _own_table(layer: Module) -> Table:
    """Past any `read_through`."""
    table = backend().modules.parameters(layer)
    return table.original if isinstance(table, TableView) else table


def _join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key
