"""Answering a model's questions about sizes while it runs on a graph, which has only -1 for them.

An eager run first notes what each line of the model's code reads. On the graph, a free size is a
scalar value; where Python needs that as a number, it gets the eager one, and the port a condition.
"""

from __future__ import annotations

import functools
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from types import CodeType
from typing import Any

import paddle
from paddle.pir import Value

from polymp.porting.capture.refusals import ON_VALUES, NotPortable, is_library
from polymp.porting.capture.sizes import Dim, Number, Symbolic
from polymp_paddle.capture import private
from polymp_paddle.pir.folding import Numbers, can_fold, folded

_Site = tuple[CodeType, int]
_Change = tuple[object, str, object]
_shape_of = paddle.shape


class _Sizes(list[Any]):
    """Like an eager tensor's shape, it can be added to a list or to a tuple."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _Sizes(found) if isinstance(index, slice) else found

    def __add__(self, other: Any) -> Any:
        return (*self, *other) if isinstance(other, tuple) else _Sizes([*self, *other])

    def __radd__(self, other: Any) -> Any:
        return (*other, *self) if isinstance(other, tuple) else _Sizes([*other, *self])


class Shapes:
    """`on_answer` hears of each value that Python was given as a number."""

    def __init__(self, on_answer: Callable[[Value, Number], None]) -> None:
        self._on_answer = on_answer
        self._seen: dict[_Site | None, deque[list[int]]] = defaultdict(deque)
        self._known: dict[int, Any] = {}

    def eager_changes(self) -> list[_Change]:
        def read(x: paddle.Tensor, site: _Site | None) -> list[int]:
            if site:
                self._seen[site].append(list(private.eager_shape(x)))
            return private.eager_shape(x)

        def shape(x: paddle.Tensor) -> paddle.Tensor:
            read(x, _site())
            return _shape_of(x)

        def length(x: paddle.Tensor) -> int:
            if not (sizes := read(x, _site())):
                raise TypeError("len() of a 0-D tensor")
            return sizes[0]

        sizes = property(lambda x: read(x, _site()))
        return [
            (paddle.Tensor, "shape", sizes),
            (paddle.Tensor, "__len__", length),
            (paddle, "shape", shape),
        ]

    def static_changes(self) -> list[_Change]:
        def length(x: Value) -> int:
            if not (site := _site()) or not (sizes := self._sizes(x, site)):
                raise TypeError("len() of a value")
            return int(sizes[0])

        def index(x: Value) -> int:
            if not _site():  # Paddle's own code asks, to tell a value from a number
                raise TypeError("a value is no index")
            return int(x)

        def shape(x: Any) -> Value:
            return self._measured(x, _site())

        answers = {"__bool__": bool, "__int__": int, "__float__": float}
        return [
            (Value, "shape", property(lambda x: self._sizes(x, _site()))),
            (Value, "__len__", length),
            (Value, "__index__", index),
            (Value, "__ceil__", lambda x: x.astype("float64").ceil().astype("int64")),
            (Value, "__floor__", lambda x: x.astype("float64").floor().astype("int64")),
            (paddle, "shape", shape),
            *(
                (Value, name, functools.partialmethod(_answer, self, kind))
                for name, kind in answers.items()
            ),
        ]

    def answer(self, x: Value, kind: type) -> Any:
        numbers = self._evaluated(x)
        if not isinstance(numbers, Numbers) or isinstance(numbers.values.item(), Symbolic):
            raise NotPortable("A choice by a tensor's value", ON_VALUES)
        self._on_answer(x, answer := kind(numbers.values.item()))
        return answer

    def _sizes(self, x: Value, site: _Site | None) -> list[Any]:
        sizes = private.static_shape(x)
        if not site:
            return sizes
        if min(sizes, default=1) > 0:
            self._next(site)
            return _Sizes(sizes)
        whole = self._measured(x, site)
        return _Sizes(whole[dim] if size <= 0 else size for dim, size in enumerate(sizes))

    def _measured(self, x: Any, site: _Site | None) -> Value:
        whole = _shape_of(x)
        if (sizes := self._next(site)) is not None:
            self._known[whole.hash()] = Numbers.of(sizes, "int64")
        return whole

    def _next(self, site: _Site | None) -> list[int] | None:
        return self._seen[site].popleft() if self._seen[site] else None

    def _evaluated(self, x: Value) -> Any:
        """Return what a value is for the example, or None if that takes a tensor's values."""
        if x.hash() not in self._known:
            operation = x.get_defining_op()
            operator, operands = private.operator_of(operation), operation.operands_source()
            if operator.name.startswith("shape"):
                sizes = enumerate(private.static_shape(operands[0]))
                found: Any = Numbers.of([Dim(None, d) if n < 0 else n for d, n in sizes], "int64")
            elif can_fold(operator):
                found = folded(operator, [self._evaluated(each) for each in operands])
            else:
                found = None
            self._known[x.hash()] = found
        return self._known[x.hash()]


def _answer(x: Value, shapes: Shapes, kind: type) -> Any:
    return shapes.answer(x, kind)


def _site() -> _Site | None:
    """The line that called the caller, if it is the model's."""
    frame = sys._getframe(2)
    return (frame.f_code, frame.f_lineno) if _is_the_models(frame.f_code.co_filename) else None


@functools.cache
def _is_the_models(file: str) -> bool:
    """Paddle's functions know what to do with a size of -1, but the models that it ships do not."""
    return (
        not is_library(file) or "/vision/models/" in file or file.endswith("layer/transformer.py")
    )
