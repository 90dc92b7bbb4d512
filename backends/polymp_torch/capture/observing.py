"""Calling a model or its port, and keeping what the comparison needs."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from polymp.porting.program import Name
from polymp.support.tree import tree_map
from polymp_torch.capture.example import Example, Inputs, pattern_of, tensors_in
from polymp_torch.capture.restoring import restored
from polymp_torch.capture.same_draws import SameDraws

CallKey = tuple[str, int]
"""A layer's name, and how often the layer was called before."""


@dataclass
class Observation:
    """What one call gave."""

    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)
    """Of each trainable parameter and floating input."""
    layer_outputs: dict[CallKey, torch.Tensor] = field(default_factory=dict)
    """The first tensor that each call returned, in the order in which the calls ended."""
    layer_gradients: dict[tuple[CallKey, str], torch.Tensor] = field(default_factory=dict)
    """The gradient of each call's first "input" and "output"."""


def observe(
    model: torch.nn.Module,
    example: Example,
    inputs: Inputs,
    training: bool,
    *,
    gradients: bool = False,
    layers: bool = False,
) -> Observation:
    """Call the model or its port, and leave it as it was."""
    seen = Observation()

    def add_output(where: str, tensor: torch.Tensor) -> Name:
        seen.outputs[where] = tensor
        return Name(where)

    leaves = {
        name: x.clone().requires_grad_(x.is_floating_point() and example.inputs_take_gradients)
        for name, x in inputs.items()
    }
    with contextlib.ExitStack() as stack:
        for context in (restored(model), torch.enable_grad(), warnings.catch_warnings()):
            stack.enter_context(context)
        warnings.simplefilter("ignore")
        if layers:
            stack.enter_context(_watching_layers(model, seen))
        model.train(training)
        # Fused attention would draw its dropout mask inside the kernel.
        with SameDraws(), sdpa_kernel(SDPBackend.MATH) if training else contextlib.nullcontext():
            result = example.call({name: x.clone() for name, x in leaves.items()}, model)
            pattern_of(result, "result", add_output)
            if gradients:
                seen.gradients = _gradients(
                    seen.outputs, {**leaves, **dict(model.named_parameters())}
                )
        seen.outputs = {where: x.detach().clone() for where, x in seen.outputs.items()}
        seen.buffers = {name: x.detach().clone() for name, x in model.named_buffers()}
    return seen


def _gradients(outputs: Inputs, sources: Inputs) -> dict[str, torch.Tensor]:
    """Differentiate a fixed random mix of the outputs, in which no error can cancel."""
    sources = {name: x for name, x in sources.items() if x.requires_grad}
    ends = [x for x in outputs.values() if x.requires_grad]
    found: Any = [None] * len(sources)
    if ends and sources:
        # Unlike `randn_like`, this does not depend on the output's layout in memory.
        weights = [torch.randn(x.shape).to(x) for x in ends]
        found = torch.autograd.grad(ends, list(sources.values()), weights, allow_unused=True)
    return {
        name: torch.zeros_like(x) if gradient is None else gradient.to_dense()
        for (name, x), gradient in zip(sources.items(), found, strict=True)
    }


@contextlib.contextmanager
def _watching_layers(model: torch.nn.Module, seen: Observation) -> Iterator[None]:
    calls: Counter[str] = Counter()

    def watch(key: tuple[CallKey, str], tensors: list[torch.Tensor]) -> None:
        if tensors and tensors[0].requires_grad and not tensors[0].is_leaf:
            tensors[0].register_hook(functools.partial(seen.layer_gradients.__setitem__, key))

    def before(name: str, layer: Any, args: Any, kwargs: Any) -> None:
        watch(((name, calls[name]), "input"), tensors_in((args, kwargs)))

    def after(name: str, layer: Any, args: Any, result: Any) -> Any:
        # On a copy, the gradient is seen before any hook that the layer put on its result.
        result = tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, result)
        if tensors := tensors_in(result):
            seen.layer_outputs[name, calls[name]] = tensors[0].detach().clone()
        watch(((name, calls[name]), "output"), tensors)
        calls[name] += 1
        return result

    with contextlib.ExitStack() as hooks:
        for name, layer in model.named_modules():
            early = functools.partial(before, name)
            hooks.enter_context(layer.register_forward_pre_hook(early, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(functools.partial(after, name)))
        yield
