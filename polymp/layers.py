"""Walking a native model, and changing how its layers run for the length of a `with` block."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, cast

from polymp.errors import SetupError
from polymp.interfaces.modules import Table
from polymp.interfaces.precision import LayerChoice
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


def device_of(model: Module) -> str | None:
    return next((backend().tensors.device(slot.tensor) for slot in slots(model)), None)


def move_(model: Module, device: str) -> None:
    """PyTorch and OneFlow build native layers on the CPU, whichever device a run uses."""
    if any(backend().tensors.device(slot.tensor) != device for slot in slots(model)):
        backend().modules.move_(model, device)


def matches(name: str, pattern: str) -> bool:
    """Whether a shell-style pattern matches the whole name, or its end after a dot."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


def abridged(names: list[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def listed_problems(problems: Mapping[str, list[str]]) -> str:
    """A line for each kind of problem that has cases, with all of them."""
    return "".join(f"\n  {kind}: {', '.join(cases)}" for kind, cases in problems.items() if cases)


def select(
    model: Module, choices: LayerChoice | Iterable[LayerChoice], setting: str
) -> dict[str, Module]:
    """The chosen layers by name, in the model's order. A choice that matches none is an error."""
    layers = dict(walk(model))
    is_one = isinstance(choices, (str, type, backend().modules.base))
    chosen: set[str] = set()
    for choice in cast(Iterable[LayerChoice], [choices] if is_one else choices):
        found = {name for name, layer in layers.items() if _is_chosen(name, layer, choice)}
        if not found:
            listed = abridged([name for name in layers if name])
            raise SetupError(f"{setting}: {choice!r} matches no layer. The model has: {listed}")
        chosen |= found
    return {name: layer for name, layer in layers.items() if name in chosen}


def intercept(layer: Module, around: Callable[..., Any], method: str = "forward") -> None:
    """Run `around(forward, *args, **kwargs)` in place of the layer's `forward`.

    Unlike hooks, this means the same in every framework, and can put a `with` around the call.
    """
    vars(layer)[method] = functools.partial(around, getattr(layer, method))


@contextlib.contextmanager
def intercepted(
    layer: Module, around: Callable[..., Any], method: str = "forward"
) -> Iterator[None]:
    own = vars(layer)
    previous = own.get(method)
    intercept(layer, around, method)
    try:
        yield
    finally:
        if previous is None:
            del own[method]
        else:
            own[method] = previous


@contextlib.contextmanager
def read_through(
    layer: Module, convert: Callable[[str, Tensor], Tensor], also_listed: bool = False
) -> Iterator[None]:
    """Make `layer.weight` and its like give `convert(key, parameter)`, whoever reads them.

    `parameters()` still lists what it did before, unless `also_listed`.
    """
    modules = backend().modules
    table = modules.parameters(layer)
    modules.set_parameters(layer, _ConvertingTable(table, convert, also_listed))
    try:
        yield
    finally:
        modules.set_parameters(layer, table)


@contextlib.contextmanager
def substituted(replacements: Iterable[tuple[Slot, Tensor | None]]) -> Iterator[None]:
    """Put other tensors in a model's slots."""
    changes = [(slot, slot.tensor, tensor) for slot, tensor in replacements]
    for slot, _, tensor in changes:
        slot.table[slot.key] = tensor
    try:
        yield
    finally:
        for slot, original, _ in changes:
            slot.table[slot.key] = original


@contextlib.contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Evaluation mode, after which each layer has its own mode again."""
    modes = [(layer, layer.training) for layer in distinct_layers(model)]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])
        for layer, training in modes:
            layer.training = training


class _ConvertingTable(MutableMapping[str, "Tensor | None"]):
    def __init__(
        self, table: Table, convert: Callable[[str, Tensor], Tensor], also_listed: bool
    ) -> None:
        self._table, self._convert, self._also_listed = table, convert, also_listed
        self.original: Table = getattr(table, "original", table)

    def __getitem__(self, key: str) -> Tensor | None:
        value = self._table[key]
        return None if value is None else self._convert(key, value)

    def __setitem__(self, key: str, value: Tensor | None) -> None:
        self._table[key] = value

    def __delitem__(self, key: str) -> None:
        del self._table[key]

    def __contains__(self, key: object) -> bool:
        return key in self._table

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)

    def items(self) -> Any:
        return super().items() if self._also_listed else self._table.items()


def _own_table(layer: Module) -> Table:
    """Past any `read_through`."""
    table = backend().modules.parameters(layer)
    return table.original if isinstance(table, _ConvertingTable) else table


def _is_chosen(name: str, layer: Module, choice: LayerChoice) -> bool:
    if isinstance(choice, str):
        return bool(name) and matches(name, choice)
    return isinstance(layer, choice) if isinstance(choice, type) else layer is choice


def _join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key
