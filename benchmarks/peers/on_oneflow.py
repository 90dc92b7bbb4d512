"""OneFlow's tools, on one rank."""

from __future__ import annotations

from typing import Any

import numpy as np
import oneflow as flow
from oneflow import nn

from peers import Step, Work
from peers.llama import Dialect, plain_llama, weights_of


class _RMSNorm(nn.Module):  # type: ignore[misc]
    """OneFlow's own has no CPU kernel."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(flow.ones(width)), eps

    def forward(self, x: Any) -> Any:
        return x * flow.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


class _Graph(nn.Graph):  # type: ignore[misc]
    def __init__(self, model: Any, optimizer: Any) -> None:
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer)
        self.config.allow_fuse_add_to_output(True)
        self.config.allow_fuse_model_update_ops(True)
        self.config.allow_fuse_cast_scale(True)

    def build(self, tokens: Any, targets: Any) -> Any:
        loss = self.model(tokens, targets)
        loss.backward()
        return loss


def plain(work: Work) -> Step:
    model, optimizer = _parts(work)

    def step(batch: Any) -> float:
        loss = model(*_tensors(batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        return _finished(loss)

    return step


def graph(work: Work) -> Step:
    compiled = _Graph(*_parts(work))
    return lambda batch: _finished(compiled(*_tensors(batch)))


def _finished(loss: Any) -> float:
    """The loss is ready before the update has run, which would then fall into the next turn."""
    flow._oneflow_internal.eager.Sync()
    return float(loss.numpy())


def _tensors(batch: Any) -> list[Any]:
    return [flow.tensor(np.ascontiguousarray(batch[key])) for key in ("tokens", "targets")]


def _parts(work: Work) -> tuple[Any, Any]:
    future = flow.tensor(np.triu(np.full((work.length,) * 2, -1e9, np.float32), 1))

    def attention(*parts: Any) -> Any:
        query, key, value = (part.transpose(1, 2) for part in parts)
        scores = flow.matmul(query * query.shape[-1] ** -0.5, key, transpose_b=True)
        return (flow.softmax(scores + future, -1) @ value).transpose(1, 2)

    def linear(inputs: int, outputs: int) -> Any:
        return nn.Linear(inputs, outputs, bias=False)

    dialect = Dialect(flow, nn.Module, nn.ModuleList, linear, _RMSNorm, flow.tensor, attention)
    model = plain_llama(dialect, work)
    model.load_state_dict({name: flow.tensor(each) for name, each in weights_of(work).items()})
    return model, flow.optim.AdamW(model.parameters(), work.lr, weight_decay=0.01)
