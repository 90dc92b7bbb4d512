"""Making a model and its port draw the same random numbers, and compute in float64."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from polymp.porting.capture.draws import normal, uniform
from polymp_paddle.capture.private import C_OPS, patched

_TAKE_A_DTYPE = "arange assign_value_ cast empty eye full full_ full_like linspace sum"


def same_draws() -> contextlib.AbstractContextManager[None]:
    def like(x: paddle.Tensor, draw: Callable[[int], Any]) -> paddle.Tensor:
        values = draw(math.prod(x.shape)).reshape(x.shape)
        return paddle.to_tensor(values, place=x.place).astype(x.dtype)

    def dropout(x: Any, seed: Any, p: Any, is_test: bool, mode: str, *rest: Any, **out: Any) -> Any:
        if is_test:
            return x if mode == "upscale_in_train" else x * (1 - p)
        kept = x * (like(x, uniform) < 1 - p).astype(x.dtype)
        return kept / (1 - p) if mode == "upscale_in_train" and p < 1 else kept

    def between(shape: Any, dtype: Any, low: Any, high: Any, *rest: Any, **out: Any) -> Any:
        return like(paddle.zeros(shape, dtype), uniform) * (high - low) + low

    def gaussian(
        shape: Any, mean: Any, std: Any, seed: int, dtype: Any, *rest: Any, **out: Any
    ) -> Any:
        return like(paddle.zeros(shape, dtype), normal) * std + mean

    def bernoulli(x: Any, **out: Any) -> Any:
        return (like(x, uniform) < x).astype(x.dtype)

    def rnn(
        x: Any, states: Any, weights: Any, lengths: Any, scratch: Any, p: float, *rest: Any
    ) -> Any:
        """The kernel drops between its layers, so run them one by one."""
        both, _, width, layers, mode, seed, is_test = rest
        if is_test or not p:
            return kernel(x, states, weights, lengths, scratch, p, *rest)
        cells, last = 1 + both, []
        for layer in range(layers):
            x = dropout(x, None, p, not layer, "upscale_in_train")
            own = [
                each
                for half in (0, layers)
                for each in weights[2 * cells * (layer + half) :][: 2 * cells]
            ]
            first = [each[cells * layer : cells * (layer + 1)] for each in states]
            x, _, state = kernel(
                x, first, own, lengths, scratch, 0.0, both, x.shape[2], width, 1, mode, seed, False
            )
            last.append(state)
        return x, None, [paddle.concat(each) for each in zip(*last, strict=True)]

    kernel = C_OPS.rnn
    draws = {
        "rnn": rnn,
        "dropout": dropout,
        "uniform": between,
        "gaussian": gaussian,
        "bernoulli": bernoulli,
    }
    return patched(*((C_OPS, name, draw) for name, draw in draws.items()))


@contextlib.contextmanager
def widening() -> Iterator[None]:
    def widened(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            is_dtype = [isinstance(each, paddle.dtype) and each == paddle.float32 for each in args]
            wide = (
                paddle.float64 if flag else each for each, flag in zip(args, is_dtype, strict=True)
            )
            return function(*wide, **kwargs)

        return call

    def with_wide_result(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            return result.astype("float64") if result.dtype == paddle.float32 else result

        return call

    changes: list[tuple[object, str, object]] = [
        (C_OPS, name, widened(getattr(C_OPS, name))) for name in _TAKE_A_DTYPE.split()
    ]
    makers = (paddle, "to_tensor"), (C_OPS, "one_hot")
    changes += [(owner, name, with_wide_result(getattr(owner, name))) for owner, name in makers]
    before = paddle.get_default_dtype()
    paddle.set_default_dtype("float64")
    try:
        with patched(*changes):
            yield
    finally:
        paddle.set_default_dtype(before)
