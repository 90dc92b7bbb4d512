"""What a rule uses to write the operations for one ATen call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from polymp.interfaces.types import DTYPES
from polymp.porting.stock import signature_of
from polymp_torch.capture import private
from polymp_torch.capture.graph import Call, Operation, Variable, leaves, mapped
from polymp_torch.capture.refusals import NotPortable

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


class NoRule(Exception):
    """Raised by a rule for a case that is left to PyTorch's decomposition."""


class Emitter:
    """`emit.relu(x)` adds a call of `ops.relu`, and returns the variable for its result.

    `result` is what the ATen call gave in the export: a variable with its shape and dtype, or a
    tuple of them. `arguments` has the call's arguments under ATen's names.
    """

    def __init__(self, call: Call, result: Any = None, schema: Any = None) -> None:
        self._call, self._schema = call, schema
        self.result = result
        self.arguments: dict[str, Any] = {}

    def __getattr__(self, function: str) -> Callable[..., Variable]:
        return functools.partial(self.function, function)

    def function(self, name: str, /, *args: Any, into: Any = None, **options: Any) -> Any:
        """`into` is the target, if that is not one new variable."""
        if (signature := signature_of(name)) is None:
            raise NoRule
        try:
            bound = signature.bind(*args, **options)
        except TypeError:
            raise NoRule from None
        # Equal calls get one spelling, and the defaults let the two modes' calls be compared.
        bound.apply_defaults()
        positional: list[Any] = []
        for key, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                positional += bound.arguments.pop(key)
            elif parameter.default is parameter.empty and parameter.kind != parameter.KEYWORD_ONLY:
                positional.append(bound.arguments.pop(key))
        target = Variable() if into is None else into
        return self.append(Operation(name, tuple(positional), dict(bound.arguments), target))

    def append(self, operation: Operation) -> Any:
        for variable in leaves(operation.target):
            variable.maker = operation
        self._call.items.append(operation)
        return operation.target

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

    def cast(self, x: Variable, dtype: str) -> Variable:
        if x.dtype == dtype:
            return x
        return self.function("astype", x, dtype, into=Variable(x.shape, dtype))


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


def check_dtypes(*values: Any) -> None:
    for each in leaves(values):
        if isinstance(each, Variable) and each.dtype and each.dtype not in DTYPES:
            raise NotPortable(f"A tensor of dtype {each.dtype}", "Compute it with real numbers.")
