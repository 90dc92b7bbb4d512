"""Capture's calls to private Paddle APIs.

The public way to a graph, `to_static`, rewrites a model's source, fails on more models than a plain
static guard does, and can hang.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle.base.framework import _dygraph_guard
from paddle.jit.dy2static.utils import graph_tracing_guard
from paddle.pir import Value

from polymp.porting.capture.refusals import users_line
from polymp_paddle.pir.operators import Operator, Result, as_written

C_OPS = paddle._C_ops
"""The kernels behind every public function, and so the one place to change a draw or a dtype."""
static_shape: Callable[[Value], list[int]] = Value.shape.__get__
eager_shape: Callable[[paddle.Tensor], list[int]] = paddle.Tensor.shape.__get__
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


@contextlib.contextmanager
def patched(*changes: tuple[object, str, object]) -> Iterator[None]:
    """Give attributes of Paddle's modules and classes other values for a while."""
    with contextlib.ExitStack() as stack:
        for owner, name, value in changes:
            if name in vars(owner):
                stack.callback(setattr, owner, name, vars(owner)[name])
            else:
                stack.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield


@contextlib.contextmanager
def static_graph(program: Any, stored: dict[int, paddle.Tensor]) -> Iterator[None]:
    """Record operators in `program`. Afterwards `stored` has the tensor behind each weight's id."""
    with _dygraph_guard(None), paddle.static.program_guard(program, paddle.static.Program()):
        failure = None
        with graph_tracing_guard(program) as context:
            try:
                yield
            except BaseException as error:  # or Paddle would keep the weights for a later program
                failure = error
        if failure:
            raise failure
        stored.update(
            (value.hash(), x) for x, value in zip(*context.get_params_with_values(), strict=True)
        )


def last_operator(program: Any) -> int:
    """The ids of a program's operators rise in the order in which they were made."""
    block = program.global_block()
    return -1 if block.empty() else int(block.back().id())


def result_of(value: Value) -> Result:
    if not value.initialized() or not value.is_dense_tensor_type():
        return Result(value.hash())
    dtype = str(value.dtype).rpartition(".")[2].lower()
    return Result(value.hash(), dtype, tuple(static_shape(value)), value.stop_gradient)


def operator_of(operation: Any) -> Operator:
    attributes = operation.attrs()
    stack = attributes.pop("op_callstack", ())

    def line() -> str:
        return users_line((file, int(n)) for file, n in reversed(_FRAME.findall("\n".join(stack))))

    inputs = [
        None if x is None or not x.initialized() else x.hash() for x in operation.operands_source()
    ]
    plain = {key: as_written(value) for key, value in attributes.items()}
    name = operation.name().removeprefix("pd_op.")
    return Operator(name, plain, inputs, [*map(result_of, operation.results())], line)


def settings_of(layer: paddle.nn.Layer) -> dict[str, Any]:
    """Stock layers keep their arguments under names that begin with an underscore."""
    return {key.lstrip("_"): value for key, value in vars(layer).items()}
