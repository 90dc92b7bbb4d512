"""What the tensors and modules of every framework have in common, for type checkers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = Sequence[int]
Operand: TypeAlias = "Tensor | float"

HALF_DTYPES = ("float16", "bfloat16")
FLOAT_DTYPES = (*HALF_DTYPES, "float32", "float64")
DTYPES = (*FLOAT_DTYPES, "int64", "int32", "int16", "int8", "uint8", "bool")

_Self = TypeVar("_Self")


class Tensor(Protocol):
    """The framework's own tensor, as far as portable code may rely on it.

    A backend's tensors must have these operators, with broadcasting, and indexing by integers and
    slices. For everything else, portable code uses `polymp.ops`.
    """

    @property
    def shape(self) -> Shape: ...
    @property
    def ndim(self) -> int: ...
    def backward(self) -> None: ...
    def __getitem__(self, index: Any) -> Tensor: ...
    def __neg__(self) -> Tensor: ...
    def __invert__(self) -> Tensor: ...
    def __add__(self, other: Operand) -> Tensor: ...
    def __radd__(self, other: Operand) -> Tensor: ...
    def __sub__(self, other: Operand) -> Tensor: ...
    def __rsub__(self, other: Operand) -> Tensor: ...
    def __mul__(self, other: Operand) -> Tensor: ...
    def __rmul__(self, other: Operand) -> Tensor: ...
    def __truediv__(self, other: Operand) -> Tensor: ...
    def __rtruediv__(self, other: Operand) -> Tensor: ...
    def __pow__(self, other: Operand) -> Tensor: ...
    def __and__(self, other: Tensor) -> Tensor: ...
    def __or__(self, other: Tensor) -> Tensor: ...
    def __lt__(self, other: Operand) -> Tensor: ...
    def __le__(self, other: Operand) -> Tensor: ...
    def __gt__(self, other: Operand) -> Tensor: ...
    def __ge__(self, other: Operand) -> Tensor: ...
    def __eq__(self, other: Operand) -> Tensor: ...  # type: ignore[override]
    def __ne__(self, other: Operand) -> Tensor: ...  # type: ignore[override]


class Module:
    """The framework's own module class, as far as portable code may rely on it.

    Only type checkers see this class; at run time `polymp.nn.Module` is the framework's.
    """

    training: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def train(self: _Self, mode: bool = True) -> _Self:
        raise NotImplementedError

    def eval(self: _Self) -> _Self:
        raise NotImplementedError

    def parameters(self) -> Iterable[Tensor]:
        raise NotImplementedError

    def named_parameters(self) -> Iterable[tuple[str, Tensor]]:
        raise NotImplementedError

    def named_modules(self) -> Iterable[tuple[str, Module]]:
        raise NotImplementedError

    def add_module(self, name: str, module: Module) -> None:
        raise NotImplementedError

    def register_buffer(self, name: str, tensor: Tensor, persistent: bool = True) -> None:
        raise NotImplementedError

    def state_dict(self) -> Mapping[str, Tensor]:
        raise NotImplementedError
