"""PyTorch's fastest recipes for one card, and transformers' Llama in a plain loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from peers import Step, Work
from peers.on_torch import batch_tensors, llama_on_device


def blocks(work: Work) -> Step:
    """Each block compiled, and the head with its loss."""
    return _loop(_compiled(llama_on_device(work)), work)


def torchao(work: Work) -> Step:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model = llama_on_device(work)
    convert_to_float8_training(
        model.layers, config=Float8LinearConfig(emulate=work.device == "cpu")
    )
    return _loop(_compiled(model), work)


def graphed(work: Work) -> Step:
    """`blocks`, with the whole step captured by hand after three. A CPU has nothing to capture."""
    on_card = work.device != "cpu"
    train = _training(_compiled(llama_on_device(work)), work, capturable=on_card)
    inputs: list[Any] = []
    graph, stream = (torch.cuda.CUDAGraph(), torch.cuda.Stream()) if on_card else (None, None)
    steps, loss = 0, None

    def step(batch: Any) -> float:
        nonlocal steps, loss
        steps, given = steps + 1, batch_tensors(batch, work)
        inputs[:] = inputs or given
        for fixed, values in zip(inputs, given, strict=True):
            fixed.copy_(values)
        if graph is None:
            return float(train(*inputs))
        if steps <= 3:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                return float(train(*inputs))
        if loss is None:
            with torch.cuda.graph(graph, stream=stream):
                loss = train(*inputs)
        graph.replay()
        return float(loss)

    return step


class StockLlama(nn.Module):  # type: ignore[misc]
    """transformers' model, with the call of the other Llamas."""

    def __init__(self, work: Work) -> None:
        import transformers

        super().__init__()
        settings = {name: value for name, value in vars(work.config).items() if value is not None}
        with torch.device(work.device):
            self.llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
        self.llama.load_state_dict({k: torch.from_numpy(v) for k, v in work.weights.items()})

    def forward(self, tokens: Any, targets: Any) -> Any:
        return self.llama(tokens, labels=tokens, shift_labels=targets, use_cache=False).loss


def stock_loop(work: Work) -> Step:
    return _loop(StockLlama(work), work)


def _compiled(model: Any) -> Any:
    for block in model.layers:
        block.compile()
    model.loss = torch.compile(model.loss)
    return model


def _training(model: Any, work: Work, capturable: bool = False) -> Callable[..., Any]:
    optimizer = torch.optim.AdamW(model.parameters(), work.lr, fused=True, capturable=capturable)

    def train(tokens: Any, targets: Any) -> Any:
        with torch.autocast(work.device.partition(":")[0], torch.bfloat16, cache_enabled=False):
            loss = model(tokens, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train


def _loop(model: Any, work: Work) -> Step:
    train = _training(model, work)
    return lambda batch: float(train(*batch_tensors(batch, work)))
