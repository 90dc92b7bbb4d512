"""What a rule uses to write the operations for one ATen call."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from polymp.porting.capture import emitter
from polymp.porting.capture.emitter import NoRule
from polymp.porting.capture.graph import Call, Variable, mapped
from polymp.porting.stock import signature_of
from polymp_torch.capture import private

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_IGNORED = frozenset(
    [
        "cudnn_enable",
        "cudnn_enabled",
        "device",
        "half_to_float",
        "implicit",
        "layout",
        "memory_format",
        "non_blocking",
        "pin_memory",
        "sorted",
        "sparse",
        "sparse_grad",
        "stable",
    ]
)


class Emitter(emitter.Emitter):
    """`result` is what the ATen call gave in the export: a variable with its shape and dtype, or a
    tuple of them. `arguments` has the call's arguments under ATen's names.
    """

    def __init__(self, call: Call, result: Any = None, schema: Any = None) -> None:
        super().__init__(call)
        self.result, self._schema = result, schema
        self.arguments: dict[str, Any] = {}

    def alike(self, name: str, **changes: Any) -> Any:
        """Call a function that has the ATen operator's meaning, and its names or their order."""
        if (signature := signature_of(name)) is None:
            raise NoRule
        given, passed = self.arguments | changes, {}
        places = [k for k, p in signature.parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
        for index, declared in enumerate(self._schema.arguments):
            key, value = declared.name, given[declared.name]
            if key in signature.parameters:
                passed[key] = value
            elif key in _IGNORED:
                continue
            elif index < len(places) and places[index] not in given and key != "dtype":
                passed[places[index]] = value
            elif key == "dtype" and value is not None:
                passed[places[0]] = self.cast(passed[places[0]], value)
            elif not declared.has_default_value() or value != plain(declared.default_value):
                raise NoRule
        return self.function(name, into=self.result, **_without_unset(passed, signature))


def _without_unset(passed: Mapping[str, Any], signature: inspect.Signature) -> dict[str, Any]:
    """ATen leaves an option unset with None, or with an empty list of dimensions or strides."""
    return {
        key: value
        for key, value in passed.items()
        if value not in (None, ()) or signature.parameters[key].default is inspect.Parameter.empty
    }


def plain(value: Any) -> Any:
    """Turn the numbers and dtypes of an export into ints, floats, sympy expressions and names."""

    def converted(leaf: Any) -> Any:
        if isinstance(leaf, SYMBOLIC):
            expression = private.expression_of(leaf)
            if expression.free_symbols:
                return expression
            return dict(zip(SYMBOLIC, (int, float, bool), strict=True))[type(leaf)](expression)
        return dtype_of(leaf) if isinstance(leaf, torch.dtype) else leaf

    return mapped(converted, value)


def dtype_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def described(value: Any) -> Any:
    """Return a new variable for each tensor in the result of an exported call."""
    return mapped(
        lambda x: Variable(plain(x.shape), dtype_of(x.dtype)) if torch.is_tensor(x) else Variable(),
        value,
    )
