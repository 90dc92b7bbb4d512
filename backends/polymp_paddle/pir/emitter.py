"""What a rule uses to read a PIR operator's operands, and to write its functions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from polymp.native.arrays import tensor
from polymp.porting.capture import emitter
from polymp.porting.capture.graph import Call, Operation, Variable, leaves
from polymp.porting.capture.refusals import ON_VALUES, NotPortable
from polymp.porting.capture.sizes import Number, Symbolic
from polymp.porting.program import REQUIRE
from polymp_paddle.pir.folding import Numbers
from polymp_paddle.pir.operators import FREE, Result

# A rule's annotations say in which form it takes each operand.
Tensors: TypeAlias = list[Variable]
Ints: TypeAlias = list[Number]
Operand: TypeAlias = Any
"""A `Number` if the tensor is one, and else a variable."""


@dataclass(frozen=True)
class Reformed:
    """A weight that the port keeps in PyTorch's layout, and that Paddle's code reads in its own."""

    stored: Variable
    is_transposed: bool
    """If not, it is flattened."""


class Emitter(emitter.Emitter):
    """`result` is what PIR says of the operator's first result."""

    def __init__(self, call: Call, result: Result = Result(0)) -> None:  # noqa: B008 - frozen
        super().__init__(call)
        self.result = result

    def tensor(self, value: Any) -> Variable:
        if isinstance(value, Numbers):
            return self._from_numbers(value)
        if isinstance(value, Reformed):
            x = value.stored
            if value.is_transposed:
                return self.transpose(x, 0, 1, into=Variable(x.shape[::-1], x.dtype))
            return self.flatten(x, into=Variable((int(np.prod(x.shape)),), x.dtype))
        if not isinstance(value, Variable):
            raise TypeError("an operand is no tensor")
        return value

    def tensors(self, values: Sequence[Any]) -> Tensors:
        return [self.tensor(each) for each in values]

    def ints(self, value: Any) -> Ints:
        if not all(isinstance(each, Numbers) for each in leaves(value)):
            raise NotPortable("A size from a tensor's values", ON_VALUES)
        return [number for each in leaves(value) for number in each.values.flat]

    def number(self, value: Any) -> Number:
        (number,) = self.ints(value)
        return number

    def operand(self, value: Any) -> Operand:
        is_number = isinstance(value, Numbers) and value.values.size == 1
        return value.values.item() if is_number else self.tensor(value)

    def constant(self, values: Any, dtype: str) -> Variable:
        array = np.asarray(values)
        return Variable(array.shape, dtype, stored=("", tensor(array, dtype)))

    def measured(self, x: Variable, ndim: int) -> Variable:
        """Let a value inside a rule tell its sizes."""
        return x if x.shape else Result(0, x.dtype, (FREE,) * ndim).variable(x)

    def require(self, condition: Number, what: str) -> None:
        if isinstance(condition, Symbolic):
            self.append(Operation(REQUIRE, (condition,), {}, (), has_effect=True))
        elif not condition:
            raise NotPortable(what)

    def _from_numbers(self, numbers: Numbers) -> Variable:
        values, dtype = list(numbers.values.flat), numbers.dtype
        result = Variable(numbers.values.shape, dtype)
        if len(set(values)) <= 1:
            return self.full(result.shape, [*values, 0][0], dtype, into=result)
        if not any(isinstance(each, Symbolic) for each in values):
            return self.constant(numbers.values.tolist(), dtype)
        joined = self.cat([self.full([1], each, dtype) for each in values])
        return self.reshape(joined, result.shape, into=result)
