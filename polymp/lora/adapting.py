"""Adding adapters to a model's linear layers, and merging them into the weights."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from polymp import nn
from polymp.errors import SetupError, check_integer, check_number
from polymp.interfaces.precision import LayerChoice
from polymp.interfaces.types import Module
from polymp.native import deferring, selecting, walking
from polymp.native.roles import Roles, is_conv1d
from polymp.registry import backend
from polymp.support.listing import abridged

_Model = TypeVar("_Model", bound=Module)


def add_lora(
    model: _Model,
    rank: int = 16,
    alpha: float | None = None,
    layers: LayerChoice | Iterable[LayerChoice] | None = None,
) -> _Model:
    """Give linear layers trainable low-rank adapters, and freeze everything else, in place.

    Each then computes `linear(x) + alpha / rank * lora_B(lora_A(x))`. `lora_B` starts as zeros, so
    the results stay as they were, and the seed of `polymp.init` decides `lora_A`. Call it before
    making a trainer or an optimizer.

    Args:
        model: A native, polymp or ported model. It is also what this returns.
        rank: The width between an adapter's two matrices.
        alpha: Twice the rank by default.
        layers: Name patterns, classes or layers, which mean the linears that they are or hold. By
            default every linear but the output head.

    Raises:
        SetupError: No such linear exists, or the model has adapters already or is sharded.

    Example:
        >>> model = polymp.add_lora(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)), rank=2)
        >>> tuple(model[0].lora_A.weight.shape), tuple(model[0].lora_B.weight.shape)
        ((2, 8), (8, 2))
    """
    from polymp.nn.lora import LoraLinear  # importing it binds the backend

    walking.check_module(model)
    walking.check_whole(model, "Call add_lora before making the Trainer.")
    check_integer("rank", rank)
    check_number("alpha", alpha := 2 * rank if alpha is None else alpha, bounds="()")
    if existing := adapters_of(model):
        raise SetupError(
            f"{abridged(list(existing))} has an adapter already. Call merge_lora first."
        )
    if layers is None:
        wanted = [row.layer for row in Roles(model) if row.role == "linear"]
    else:
        parents = selecting.select(model, layers, "add_lora's layers").values()
        wanted = [layer for parent in parents for layer in walking.distinct_layers(parent)]
    linears = {id(each): each for each in wanted if each is not model and _is_plain_linear(each)}
    if not linears:
        raise SetupError("add_lora finds no plain linear layer inside the model, or its layers=.")
    for slot in walking.parameter_slots(model):
        backend().autograd.set_requires_grad(slot.tensor, False)
    _replace(model, {key: LoraLinear(each, rank, alpha) for key, each in linears.items()})
    return model


def merge_lora(model: _Model) -> _Model:
    """Add each adapter to its linear's weight, and take it out of the model, in place.

    The merged weights are float32, since half precision would round much of the change away. All
    weights stay frozen.

    Args:
        model: A model from `add_lora`, or a trainer's `whole_model()`. This returns it too.

    Raises:
        SetupError: The model has no adapter or is sharded, or an adapted weight is tied.

    Example:
        >>> model = polymp.add_lora(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)))
        >>> list(polymp.merge_lora(model).state_dict())
        ['0.weight', '0.bias', '1.weight', '1.bias']
    """
    walking.check_module(model)
    walking.check_whole(model, "Merge the trainer's whole_model().")
    deferring.check_filled(model)
    if not (adapters := adapters_of(model)):
        raise SetupError("The model has no adapter to merge.")
    tensors, slots = backend().tensors, walking.slots(model)
    for name, each in adapters.items():
        linear = each._adapted
        if any(slot.tensor is linear.weight and slot.owner is not linear for slot in slots):
            raise SetupError(
                f"{name} shares its weight with another layer, which would change too."
            )
    with backend().autograd.no_grad():
        for each in adapters.values():
            for parameter in each._adapted.parameters():
                tensors.set_storage_(parameter, tensors.cast(tensors.clone(parameter), "float32"))
            tensors.copy_(each._adapted.weight, each.weight)
    _replace(model, {id(each): each._adapted for each in adapters.values()})
    return model


def adapters_of(model: Module) -> dict[str, Any]:
    from polymp.nn.lora import LoraLinear

    return {name: x for name, x in walking.first_names(model).items() if isinstance(x, LoraLinear)}


def _is_plain_linear(layer: Module) -> bool:
    """A subclass may compute something else, or be read by its parent and never called."""
    own = nn.Linear, nn.TransposedLinear, nn.ColumnParallelLinear, nn.RowParallelLinear
    return type(layer) in (*own, backend().modules.linear) or is_conv1d(layer)


def _replace(model: Module, replacements: dict[int, Module]) -> None:
    """Put other layers in the places of those with these `id`s."""
    for parent in walking.distinct_layers(model):
        for key, child in list(backend().modules.children(parent).items()):
            if id(child) in replacements:
                setattr(parent, key, replacements[id(child)])
