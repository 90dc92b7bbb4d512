"""Building the framework's own modules from a program."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from polymp import nn
from polymp.distributed.mesh import current_mesh
from polymp.errors import SetupError
from polymp.interfaces.types import Array, Module, Tensor
from polymp.native import roles, walking
from polymp.native.arrays import tensor
from polymp.porting.calling import Binder
from polymp.porting.interpreter import LAYER, Getter, getter, runner, without
from polymp.porting.program import (
    Alias,
    Forward,
    Layer,
    LayerClass,
    Program,
    Signature,
    TensorInfo,
    joined,
)
from polymp.porting.settings import give_settings
from polymp.registry import backend
from polymp.weights import rules


def build(program: Program, read: Callable[[str], Array]) -> Module:
    """Return the program's model, on the mesh's device. `read` gives a tensor's values by name."""
    root = program.layers[""]
    assert isinstance(root, Layer)
    classes = [
        _class_of(kind, program.signature if index == root.kind else None)
        for index, kind in enumerate(program.classes)
    ]
    layers: dict[str, Module] = {}
    for name, layer in program.layers.items():
        if isinstance(layer, Alias):
            layers[name] = layers[layer.of]
        else:
            is_stock = isinstance(layer.kind, str)
            layers[name] = _stock(name, layer) if is_stock else classes[int(layer.kind)]()
            layers[name].training = layer.training
        if name:
            parent, _, key = name.rpartition(".")
            _check_free(layers[parent], key, name)
            layers[parent].add_module(key, layers[name])
    _add_tensors(program, layers, read)
    _add_conventions(program, layers)
    return layers[""]


def fill(model: Module, program: Program, read: Callable[[str], Array]) -> Module:
    """Give a model that has the program's layers their modes, tensors and frozen weights."""
    walking.check_module(model)
    layers, slots = dict(walking.walk(model)), {slot.name: slot for slot in walking.slots(model)}
    infos = {name: info for name, info in program.tensors.items() if isinstance(info, TensorInfo)}
    misfits = [f"has no layer {name!r}" for name in program.layers if name not in layers] + [
        f"has no tensor {name!r} of shape {info.shape}"
        for name, info in infos.items()
        if name not in slots or tuple(slots[name].tensor.shape) != info.shape
    ]
    if misfits:
        raise SetupError(
            f"{type(model).__name__} {misfits[0]}, which the ported model has. For a model that "
            "you have changed, use polymp.load_weights with strict=False."
        )
    for name, layer in program.layers.items():
        if isinstance(layer, Layer):
            layers[name].training = layer.training
    for name, info in infos.items():
        backend().tensors.set_storage_(slots[name].tensor, tensor(read(name), info.dtype))
        if slots[name].is_parameter:
            backend().autograd.set_requires_grad(slots[name].tensor, info.role == "parameter")
    _add_conventions(program, layers)
    return model


def _add_conventions(program: Program, layers: Mapping[str, Module]) -> None:
    """Say how the tensors go back to the original's framework, and how optimizers treat them."""
    for name, layer in program.layers.items():
        if isinstance(layer, Layer) and isinstance(layer.kind, int):
            layout, kind = program.classes[layer.kind].layout, type(layers[name])
            if layout and not roles.is_stock(kind):
                rules.assign_kind(kind, layout)
    give_settings(layers[""], program.settings)


def _stock(name: str, layer: Layer) -> Module:
    options = {key: getter(value)({}) for key, value in layer.options}
    try:
        with current_mesh().random.without_initial_weights():
            made: Module = getattr(nn, str(layer.kind))(**options)
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise SetupError(f"The model's layer {name} cannot be built: {error}") from error
    return made


def _add_tensors(
    program: Program, layers: Mapping[str, Module], read: Callable[[str], Array]
) -> None:
    # A stock layer has made tensors of its own, which the stored ones replace.
    unfilled = {
        joined(name, slot.key): tuple(slot.tensor.shape)
        for name, layer in program.layers.items()
        if isinstance(layer, Layer) and isinstance(layer.kind, str)
        for slot in walking.slots(layers[name])
    }
    made: dict[str, Tensor] = {}
    for name, listed in program.tensors.items():
        first = listed.of if isinstance(listed, Alias) else name
        info, (owner, _, key) = program.tensors[first], name.rpartition(".")
        assert isinstance(info, TensorInfo)
        if name not in unfilled:
            _check_free(layers[owner], key, name)
        elif unfilled.pop(name) != info.shape:
            raise SetupError(f"The model's tensor {name} has not the shape that its layer needs.")
        is_parameter = info.role in ("parameter", "frozen")
        if first not in made:
            made[first] = _made(info, read(first))
        if is_parameter:
            setattr(layers[owner], key, made[first])
        else:
            layers[owner].register_buffer(key, made[first], persistent=info.role == "buffer")
    if unfilled:
        raise SetupError(f"The model's tensor {next(iter(unfilled))} is missing.")


def _made(info: TensorInfo, values: Array) -> Tensor:
    made = tensor(values, info.dtype)
    if info.role in ("parameter", "frozen"):
        made = backend().tensors.parameter(made)
        backend().autograd.set_requires_grad(made, info.role == "parameter")
    return made


def _check_free(layer: Module, key: str, name: str) -> None:
    if key in vars(layer) or hasattr(type(layer), key):
        raise SetupError(
            f"The model has a layer or tensor {name}, but modules of the {backend().name} backend "
            f"use {key} for themselves. Rename it in the original, and port that again."
        )


def _class_of(kind: LayerClass, signature: Signature | None) -> type[Module]:
    """Make a class with the original's name. Only the model's own class gets a `signature`."""
    base = {"list": nn.ModuleList, "dict": nn.ModuleDict, None: nn.Module}[kind.container]
    if kind.name == base.__name__ and not (kind.forwards or kind.layout):
        return base
    members: dict[str, Any] = {"__module__": __name__}
    if signature:
        members["forward"] = backend().modules.ported_forward(_model_forward(kind, signature))
        members["forward"].__signature__ = _python_signature(signature)
    elif kind.forwards:
        members["forward"] = _layer_forward(kind)
    return type(kind.name, (base,), members)


def _python_signature(signature: Signature) -> inspect.Signature:
    """For tools that pass a model only the arguments which it names."""
    by_name = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    names = enumerate(signature.parameters)
    own = [
        inspect.Parameter(key, by_name[at >= signature.positional], default=None)
        for at, key in names
    ]
    return inspect.Signature([inspect.Parameter("__self", by_name[0]), *own])


def _layer_forward(kind: LayerClass) -> Callable[..., Any]:
    @functools.cache
    def prepared(variant: int, training: bool) -> Getter:
        return _runner(kind, kind.forwards[variant], training)

    def forward(self: Module, *args: Any, variant: int = 0, **kwargs: Any) -> Any:
        inputs = kind.forwards[variant].inputs
        scope = dict(zip(inputs, args, strict=False), **kwargs)
        if len(args) + len(kwargs) != len(inputs) or (kwargs and scope.keys() != set(inputs)):
            raise SetupError(f"The ported {kind.name} takes exactly ({', '.join(inputs)}).")
        scope[LAYER] = self
        return prepared(variant, self.training)(scope)

    return forward


def _model_forward(kind: LayerClass, signature: Signature) -> Callable[..., Any]:
    bind = Binder(signature)

    @functools.cache
    def prepared(absent: frozenset[str], training: bool) -> Getter:
        return _runner(kind, kind.forwards[0], training, absent)

    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        inputs = bind(args, kwargs)
        absent = frozenset(signature.inputs.keys() - inputs.keys())
        return prepared(absent, self.training)({**inputs, LAYER: self})

    return forward


def _runner(
    kind: LayerClass, forward: Forward, training: bool, absent: frozenset[str] = frozenset()
) -> Getter:
    if (body := forward.training if training else forward.evaluation) is None:
        raise SetupError(
            f"A {kind.name} is in {'training' if training else 'evaluation'} mode, for which the "
            "port has no such call. The original never made it, or only evaluation was ported."
        )
    return runner(without(body, absent) if absent else body)
