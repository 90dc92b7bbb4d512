"""Comparing one call of a model with the same call of its port."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from polymp.native.arrays import to_numpy
from polymp.porting.models.program import Name
from polymp.porting.models.sample import relative_gap
from polymp_torch.capture.example import Example, Inputs, pattern_of, tensors_in
from polymp_torch.capture.restoring import restored
from polymp_torch.capture.same_draws import SameDraws

OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 2e-4, 2e-3
# A gradient that should be zero, as of a key's bias, is all rounding error.
_NEGLIGIBLE_GRADIENT = 1e-3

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
    gradients: bool = True,
    layers: bool = False,
) -> Observation:
    """Call the model or its port, and leave it as it was."""
    seen = Observation()

    def add_output(where: str, tensor: torch.Tensor) -> Name:
        seen.outputs[where] = tensor
        return Name(where)

    leaves = {name: x.clone().requires_grad_(x.is_floating_point()) for name, x in inputs.items()}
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
                seen.gradients = _gradients(seen.outputs, {**leaves, **dict(model.named_parameters())})
        seen.outputs = {where: x.detach().clone() for where, x in seen.outputs.items()}
        seen.buffers = {name: x.detach().clone() for name, x in model.named_buffers()}
    return seen


def _gradients(outputs: Inputs, sources: Inputs) -> dict[str, torch.Tensor]:
    """Differentiate a fixed random mix of the outputs, in which no error can cancel."""
    sources = {name: x for name, x in sources.items() if x.requires_grad}
    ends = [x for x in outputs.values() if x.requires_grad]
    found: Any = [None] * len(sources)
    if ends and sources:
        weights = [torch.randn_like(x) for x in ends]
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

    def after(name: str, layer: Any, args: Any, result: Any) -> None:
        if tensors := tensors_in(result):
            seen.layer_outputs[name, calls[name]] = tensors[0].detach().clone()
        watch(((name, calls[name]), "output"), tensors)
        calls[name] += 1

    with contextlib.ExitStack() as hooks:
        for name, layer in model.named_modules():
            early = functools.partial(before, name)
            hooks.enter_context(layer.register_forward_pre_hook(early, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(functools.partial(after, name)))
        yield


def value_gaps(found: Mapping[Any, torch.Tensor], expected: Mapping[Any, torch.Tensor]) -> Any:
    """The gap in each expected tensor, as a share of its largest value."""
    return {
        key: relative_gap(to_numpy(found[key]), to_numpy(x))
        if key in found and (found[key].shape, found[key].dtype) == (x.shape, x.dtype)
        else torch.inf
        for key, x in expected.items()
    }


def gradient_gaps(found: Mapping[Any, torch.Tensor], expected: Mapping[Any, torch.Tensor]) -> Any:
    """The gap in each gradient, by its norm, since rounding may flip a single ReLU."""
    sizes = {key: _norm(x) for key, x in expected.items()}
    floor = max(max(sizes.values(), default=0) * _NEGLIGIBLE_GRADIENT, 1e-30)
    return {
        key: _norm(found[key] - x) / max(sizes[key], floor)
        if key in found and found[key].shape == x.shape and _finite_alike(found[key], x)
        else torch.inf
        for key, x in expected.items()
    }


def _norm(x: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(x.nan_to_num(0, 0, 0), dtype=torch.float64))


def _finite_alike(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((found.isfinite() | ~expected.isfinite()).all())


def first_differing_output(found: Observation, expected: Observation) -> str:
    """The name of the first layer to return something else. The model itself ends last."""
    shared = {key: x for key, x in expected.layer_outputs.items() if key in found.layer_outputs}
    gaps = value_gaps(found.layer_outputs, shared)
    return next((name for (name, _), gap in gaps.items() if gap > OUTPUT_TOLERANCE), "")


def first_differing_gradient(found: Observation, expected: Observation) -> str:
    """The name of the first layer that gets the right gradient, and passes on a wrong one."""
    shared = {key: x for key, x in expected.layer_gradients.items() if key in found.layer_gradients}
    gaps = gradient_gaps(found.layer_gradients, shared)
    wrong = {key for key, gap in gaps.items() if gap > GRADIENT_TOLERANCE}
    weights = gradient_gaps(found.gradients, expected.gradients)
    owners = {name.rpartition(".")[0] for name, gap in weights.items() if gap > GRADIENT_TOLERANCE}
    inside = owners | {name for (name, _), side in wrong if side == "output"}
    suspects = [
        call[0]
        for call in reversed(expected.layer_outputs)
        if (call, "output") not in wrong
        and ((call, "input") in wrong or any(_is_within(name, call[0]) for name in inside))
    ]
    # The backward pass meets a layer before those inside it, the innermost of which is to blame.
    return functools.reduce(lambda a, b: b if _is_within(b, a) else a, suspects, "")


def _is_within(name: str, outer: str) -> bool:
    return not outer or name == outer or name.startswith(f"{outer}.")
