"""The example call: naming its tensors, and making the same call at other sizes."""

from __future__ import annotations

import dataclasses
import inspect
import keyword
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import numpy as np

from polymp import ops
from polymp.errors import SetupError
from polymp.interfaces.types import Tensor
from polymp.native.arrays import tensor
from polymp.porting.program import Group, Name, Value
from polymp.registry import backend
from polymp.support.tree import tree_leaves, with_leaves

Inputs = Mapping[str, Tensor]


class Example:
    """A call of the model, whose tensors `inputs` holds by name."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        declared = inspect.signature(model.forward).parameters
        try:
            given = named_arguments(model.forward, args, kwargs)
        except TypeError as error:
            raise SetupError(f"The example does not fit the model's forward: {error}.") from None
        # A cache of keys and values is an object that changes between calls, which no port has.
        has_cache = "use_cache" in declared or hasattr(getattr(model, "config", None), "use_cache")
        takes_any = any(each.kind is each.VAR_KEYWORD for each in declared.values())
        if has_cache and (takes_any or "use_cache" in declared):
            given.setdefault("use_cache", False)
        self.model, self._given, self._by_position = model, given, len(args)
        self.inputs: dict[str, Tensor] = {}
        self.parameters = {key: pattern_of(value, key, self._add) for key, value in given.items()}
        if not self.inputs:
            raise SetupError(
                "The example has no tensor. Give the model's inputs as args or kwargs."
            )
        in_order = [
            key for key, each in declared.items() if each.kind <= each.POSITIONAL_OR_KEYWORD
        ]
        leading = next((i for i, key in enumerate(in_order) if key not in given), len(in_order))
        self.inputs_take_gradients = True
        self.modes: tuple[bool, ...] = True, False
        """The values of `training` to capture."""
        self.frees: Literal["all", "rows", "none"] = "all"
        """Which sizes a trace should leave free: any that can be, only the batch's, or none."""
        self.positional = max(leading, len(args))
        self.may_be_none = [
            key
            for key in list(self.inputs)[1:]
            if key in declared and declared[key].default is None and key in given
        ]

    def call(self, inputs: Inputs, model: Any = None) -> Any:
        """Call the model, or its port, with these tensors. One that is missing becomes None."""
        given = with_leaves(self._given, backend().tensors.is_tensor, map(inputs.get, self.inputs))
        items = list(given.items())
        args = [value for _, value in items[: self._by_position]]
        return (self.model if model is None else model)(*args, **dict(items[self._by_position :]))

    def _add(self, where: str, given: Tensor) -> Name:
        name = unused_name(where, self.inputs)
        self.inputs[name] = backend().tensors.clone(given)
        return Name(name)


def named_arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a call's arguments by name, in the order in which the function declares them."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    named: dict[str, Any] = {}
    for key, value in bound.arguments.items():
        kind = bound.signature.parameters[key].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            named |= {f"{key}_{index}": item for index, item in enumerate(value)}
        else:
            named |= value if kind is inspect.Parameter.VAR_KEYWORD else {key: value}
    return named


def pattern_of(
    value: Any, where: str, on_tensor: Callable[[str, Tensor], Name], traced: Any = ()
) -> Value:
    """Describe nested containers, in which `on_tensor` names each tensor.

    `traced` is the class that stands for tensors in a trace, if they have one of their own.
    """

    def inner(key: object, item: Any) -> Value:
        return pattern_of(item, f"{where}.{key}", on_tensor, traced)

    if backend().tensors.is_tensor(value) or isinstance(value, traced):
        return on_tensor(where, value)
    if value is None or type(value) in (bool, int, float, str):
        literal: Value = value
        return literal
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    is_named = isinstance(value, tuple) and hasattr(value, "_fields")
    members = dict(zip(value._fields, value, strict=True)) if is_named else value
    if isinstance(members, Mapping) and all(isinstance(key, str) for key in members):
        items = tuple(inner(key, each) for key, each in members.items())
        return Group("namedtuple" if is_named else "dict", items, tuple(members))
    if isinstance(value, (list, tuple)):
        items = tuple(inner(index, each) for index, each in enumerate(value))
        return Group("list" if isinstance(value, list) else "tuple", items)
    raise SetupError(
        f"{where} is a {type(value).__name__}, but a port takes and returns only tensors, plain "
        "values, and lists, tuples and dicts of these. Wrap the model in a module that does."
    )


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if backend().tensors.is_tensor(leaf)]


def unused_name(wish: str, taken: Collection[str]) -> str:
    """Return an identifier that is as close to `wish` as can be, and is not in `taken`."""
    stem = re.sub("^__+", "_", re.sub("[^A-Za-z0-9]", "_", wish))[:100]
    stem = stem if stem.strip("_") and not stem[0].isdigit() else f"x{stem}"
    name, count = stem, 1
    while name in taken or keyword.iskeyword(name):
        count += 1
        name = f"{stem}_{count}"
    return name


def resized(inputs: Inputs, sizes: Mapping[tuple[str, int], int]) -> dict[str, Tensor]:
    """Cut or repeat the inputs to other sizes. Their values are known to suit the model."""
    result = dict(inputs)
    for (name, dim), size in sizes.items():
        x = result[name]
        places = tensor(np.arange(size) % x.shape[dim], device=backend().tensors.device(x))
        result[name] = ops.index_select(x, dim, places)
    return result
