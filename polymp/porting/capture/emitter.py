"""What an operator's rule uses to write functions of `polymp.ops`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from polymp.interfaces.types import DTYPES
from polymp.porting.capture.graph import Call, Operation, Variable, leaves
from polymp.porting.capture.refusals import NotPortable
from polymp.porting.stock import signature_of

ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "div"}


class NoRule(Exception):
    """Raised by a rule for a case that it does not cover."""


class Emitter:
    """`emit.relu(x)` adds a call of `ops.relu`, and returns the variable for its result."""

    def __init__(self, call: Call) -> None:
        self._call = call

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

    def arithmetic(self, symbol: str, x: Any, y: Any, dtype: str) -> Variable:
        """Emit "+", "-", "*" or "/", for a result of `dtype`."""
        is_neutral = type(y) in (int, float) and y == (symbol in "*/")
        if is_neutral and isinstance(x, Variable) and x.dtype == dtype:
            return x
        dtypes = {each.dtype for each in (x, y) if isinstance(each, Variable)}
        result = Variable(dtype=dtype)
        # Between floating tensors and numbers, Python's operators agree on every backend.
        if dtypes == {"float32"} and not isinstance(y, bool):
            self.append(Operation(symbol, (x, y), {}, result))
        else:
            self.function(ARITHMETIC[symbol], x, y, into=result)
        return result

    def cast(self, x: Variable, dtype: str) -> Variable:
        if x.dtype != dtype:
            x = self.function("astype", x, dtype, into=Variable(x.shape, dtype))
        return x


def check_dtypes(*values: Any) -> None:
    for each in leaves(values):
        if isinstance(each, Variable) and each.dtype and each.dtype not in DTYPES:
            raise NotPortable(f"A tensor of dtype {each.dtype}", "Compute it with real numbers.")
