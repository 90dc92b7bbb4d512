"""Walking a native model: its layers, and the places where it keeps tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, cast
from weakref import WeakValueDictionary

from polymp.errors import SetupError
from polymp.interfaces.modules import Table
from polymp.interfaces.tensor_parallel import Split
from polymp.interfaces.types import Module, Tensor
from polymp.registry import backend

_sharded: WeakValueDictionary[int, Module] = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Slot:
    """One place where a model keeps a parameter or buffer: `table[key]` of the layer `owner`.

    A tied weight has several slots. `name` is the dotted name from the model's root, and
    `persistent` says whether the tensor belongs in a state dict.
    """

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
        """How the tensor ranks divide this tensor, or None if each has all of it."""
        return splits_of(self.owner).get(self.key)


def splits_of(layer: Module) -> dict[str, Split]:
    """The layer records how its tensors are split, since not every framework's take attributes."""
    splits = vars(layer).get("splits")
    items = splits.items() if isinstance(splits, dict) else ()
    return {key: split for key, split in items if isinstance(split, Split)}


def check_module(model: object) -> None:
    if not isinstance(model, backend().modules.base):
        kind = type(model)
        raise SetupError(
            f"The model is a {kind.__module__}.{kind.__qualname__}, not a module of the "
            f"{backend().name} backend. Set POLYMP_BACKEND to the model's framework."
        )


def mark_sharded(layer: Module) -> None:
    """Note that a Trainer has sharded the layer's weights, so that `check_whole` refuses it."""
    _sharded[id(layer)] = layer


def unmark_sharded(layer: Module) -> None:
    _sharded.pop(id(layer), None)


def is_sharded(layer: Module) -> bool:
    """Whether a Trainer has sharded or freed the layer's own weights."""
    return id(layer) in _sharded


def check_whole(model: Module, advice: str) -> None:
    """Refuse a model whose weights a Trainer has sharded. `advice` ends the message."""
    if any(map(is_sharded, distinct_layers(model))):
        refuse_sharded(advice)


def refuse_sharded(advice: str) -> NoReturn:
    raise SetupError(f"A Trainer has sharded this model's weights over the ranks. {advice}")


def walk(model: Module, prefix: str = "") -> Iterator[tuple[str, Module]]:
    """Yield every layer with its name, parents first. A shared layer comes once for each name."""
    yield prefix, model
    for key, child in backend().modules.children(model).items():
        if child is not None:
            yield from walk(child, _join(prefix, key))


def distinct_layers(model: Module) -> list[Module]:
    return list({id(layer): layer for _, layer in walk(model)}.values())


def first_names(model: Module) -> dict[str, Module]:
    """Return every layer once, under the first of its names."""
    first: dict[int, tuple[str, Module]] = {}
    for name, layer in walk(model):
        first.setdefault(id(layer), (name, layer))
    return dict(first.values())


def owns_parameters(layer: Module) -> bool:
    """Whether the layer has parameters of its own, apart from its children's."""
    return any(parameter is not None for parameter in real_parameter_table(layer).values())


def is_callable(layer: Module) -> bool:
    """Whether the layer defines `forward`, which a list or a dict of layers does not."""
    inherited = getattr(backend().modules.base, "forward", None)
    return getattr(type(layer), "forward", inherited) is not inherited


def slots(model: Module, parameters: bool = True) -> list[Slot]:
    """List the slots of the model's buffers and, unless told otherwise, of its parameters.

    Running statistics count as buffers, even where the framework keeps them among the parameters.
    """
    modules, is_allocated = backend().modules, backend().tensors.is_allocated
    found = []
    for prefix, layer in walk(model):
        parameter_table = real_parameter_table(layer)
        for table in (parameter_table, modules.buffers(layer)):
            for key, value in table.items():
                is_parameter = table is parameter_table and key not in modules.statistic_names
                if value is not None and (parameters if is_parameter else is_allocated(value)):
                    persistent = table is parameter_table or modules.is_persistent(layer, key)
                    name = _join(prefix, key)
                    found.append(Slot(name, layer, table, key, is_parameter, persistent))
    return found


def distinct(found: Iterable[Slot]) -> list[Slot]:
    """Keep only the first slot of each tensor, so that a tied weight comes once."""
    first: dict[int, Slot] = {}
    for slot in found:
        first.setdefault(id(slot.tensor), slot)
    return list(first.values())


def parameter_slots(model: Module) -> list[Slot]:
    return distinct(slot for slot in slots(model) if slot.is_parameter)


def distinct_parameters(parameters: Module | Iterable[Tensor]) -> list[Tensor]:
    """List a model's parameters, or the given ones, once each. Refuse what is no tensor."""
    is_tensor = backend().tensors.is_tensor
    if isinstance(parameters, backend().modules.base):
        return [slot.tensor for slot in parameter_slots(parameters)]
    given = list(cast(Iterable[Any], parameters))
    for parameter in given:
        if not is_tensor(parameter):
            raise SetupError(
                f"Expected tensors of the {backend().name} backend, but got a "
                f"{type(parameter).__name__}. Pass the model or its parameters()."
            )
    return list({id(parameter): parameter for parameter in given}.values())


def limited_table(layer: Module) -> Tensor | None:
    """Return the weight of an embedding that has a `max_norm`, and None for any other layer."""
    settings = vars(layer)
    if settings.get("max_norm", settings.get("_max_norm")) is None:  # the latter is Paddle's
        return None
    weight = real_parameter_table(layer).get("weight")
    return weight if weight is not None and 0 not in weight.shape else None


def device_of(model: Module) -> str | None:
    return next((backend().tensors.device(slot.tensor) for slot in slots(model)), None)


def move_(model: Module, device: str) -> None:
    """Move the model to `device`. PyTorch and OneFlow build layers on the CPU in any run."""
    if not all(backend().tensors.is_on(slot.tensor, device) for slot in slots(model)):
        backend().modules.move_(model, device)


class TableView:
    """The base of stand-ins for a layer's parameter table. `slots` reads `original` instead."""

    original: Table


def real_parameter_table(layer: Module) -> Table:
    """Return the layer's real parameter table, even while a `TableView` stands in for it."""
    table = backend().modules.parameters(layer)
    return table.original if isinstance(table, TableView) else table


def _join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key
