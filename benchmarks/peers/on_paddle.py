"""Paddle's tools, through its public API."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import nn

from peers import Step, Work
from peers.llama import Dialect, plain_llama, weights_of


class _RMSNorm(nn.Layer):  # type: ignore[misc]
    """Paddle's own has no CPU kernel."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = self.create_parameter([width]), eps

    def forward(self, x: Any) -> Any:
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


def plain(work: Work) -> Step:
    return _loop(_model(work), work)


def data_parallel(work: Work) -> Step:
    return _loop(paddle.DataParallel(_model(work)), work)


def _model(work: Work) -> Any:
    future = paddle.to_tensor(np.triu(np.full((work.length,) * 2, -1e9, np.float32), 1))

    def attention(*parts: Any) -> Any:
        query, key, value = (part.transpose([0, 2, 1, 3]) for part in parts)
        scores = paddle.matmul(query * query.shape[-1] ** -0.5, key, transpose_y=True)
        return (nn.functional.softmax(scores + future) @ value).transpose([0, 2, 1, 3])

    def linear(inputs: int, outputs: int) -> Any:
        return nn.Linear(inputs, outputs, bias_attr=False)

    dialect = Dialect(paddle, nn.Layer, nn.LayerList, linear, _RMSNorm, paddle.to_tensor, attention)
    model, weights = plain_llama(dialect, work), weights_of(work)
    for name, parameter in model.named_parameters():
        parameter.set_value(weights[name] if "embed" in name else weights[name].T.copy())
    return model


def _loop(model: Any, work: Work) -> Step:
    optimizer = paddle.optimizer.AdamW(work.lr, parameters=model.parameters())

    def step(batch: Any) -> float:
        loss = model(*(paddle.to_tensor(batch[key]) for key in ("tokens", "targets")))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        return float(loss)

    return step
