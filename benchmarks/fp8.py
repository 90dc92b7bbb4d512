"""The speed of FP8's flat update, and of an FP8 linear against torchao's.

python benchmarks/fp8.py [--device cuda]       # the linears need PyTorch and torchao
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from typing import Any

import polymp
from polymp import nn
from timing import hardware, report, turn_about

LAYERS = 200
# Tokens, input features, output features.
SHAPES = {
    "cpu": [(32, 384, 1024), (512, 384, 1024), (32, 2048, 2048), (512, 2048, 2048)],
    "cuda": [(4096, 4096, 4096), (16384, 8192, 8192)],
}


def updates() -> dict[str, Callable[[], object]]:
    def state_of(count: int) -> polymp.ScalingState:
        model = nn.ModuleList(nn.Linear(16, 16) for _ in range(count))
        state = polymp.ScalingState()
        state.register(polymp.PrecisionWrapper(model, "fp8", fp8=polymp.FP8(layers=nn.Linear)))
        return state

    def update(states: list[polymp.ScalingState]) -> None:
        for state in states:
            state.update()
        polymp.to_numpy(states[-1].roles["input"].fields["scale"])

    return {
        "flat": functools.partial(update, [state_of(LAYERS)]),
        "a loop over layers": functools.partial(update, [state_of(1) for _ in range(LAYERS)]),
    }


def linears(tokens: int, inputs: int, outputs: int, device: str) -> dict[str, Callable[[], object]]:
    """A forward and a backward pass, each followed by what its scales need."""
    import torch
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def layer() -> Any:
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(inputs, outputs, bias=False, device=device))

    x = torch.randn(tokens, inputs, device=device, dtype=torch.bfloat16, requires_grad=True)
    direction = torch.randn(tokens, outputs, device=device, dtype=torch.bfloat16)

    def run(model: Any, after: Callable[[], object] = lambda: None) -> Any:
        model.zero_grad()
        x.grad = None
        y = model(x)
        y.backward(direction)
        after()
        if device == "cuda":
            torch.cuda.synchronize()
        return y

    def autocast(model: Any) -> Any:
        model.forward = torch.autocast(device, torch.bfloat16)(model.forward)
        return model

    ours = polymp.PrecisionWrapper(layer(), "fp8", fp32_outputs=False)
    state = polymp.ScalingState()
    state.register(ours)
    for _ in range(polymp.FP8().window):
        run(ours, state.update)
    config = Float8LinearConfig(emulate=device == "cpu")
    cases = {
        "polymp": functools.partial(run, ours, state.update),
        "torchao": functools.partial(
            run, autocast(convert_to_float8_training(layer(), config=config))
        ),
    }
    if device == "cuda":
        cases["bf16"] = functools.partial(run, autocast(layer()))
    results = [case().float() for case in cases.values()]
    for result in results:
        assert (result - results[0]).norm() < 0.1 * results[0].norm()
    return dict(cases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=list(SHAPES), default="cpu")
    device = parser.parse_args().device
    polymp.init(device=device)
    print(hardware(device))
    report(f"Updating {LAYERS} layers", turn_about(updates()))
    for shape in SHAPES[device] if polymp.backend().name == "torch" else ():
        title = "{} tokens, {} to {} features".format(*shape)
        report(title, turn_about(linears(*shape, device)))


if __name__ == "__main__":
    main()
