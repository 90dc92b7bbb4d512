"""Calling a model or its port, and keeping what the comparison needs."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.types import Array, Module, Tensor
from polymp.native import walking
from polymp.native.arrays import is_floating, tensor, to_numpy
from polymp.native.patching import Patches
from polymp.porting.capture.example import Inputs, pattern_of, tensors_in
from polymp.porting.capture.refusals import MODES, first_line, line_of_error
from polymp.porting.capture.restoring import restored, widened
from polymp.porting.capture.tensors import layer_names, named_tensors, neutral
from polymp.porting.capture.tracer import Tracer
from polymp.porting.program import Name
from polymp.registry import backend
from polymp.support.tree import tree_map

CallKey = tuple[str, int]
"""A layer's name, and how often the layer was called before."""
Depth = Literal["inference", "outputs", "gradients", "layers"]
"""How much to observe. "inference" gives the outputs under `no_grad`."""


class OriginalFails(SetupError):
    """The original itself raises for these inputs, so there is nothing to compare with."""


@dataclass
class Observation:
    """What one call gave."""

    outputs: dict[str, Array] = field(default_factory=dict)
    buffers: dict[str, Array] = field(default_factory=dict)
    gradients: dict[str, Array] = field(default_factory=dict)
    """Of each trainable parameter and floating input."""
    layer_outputs: dict[CallKey, Array] = field(default_factory=dict)
    """The first tensor that each call returned, in the order in which the calls ended."""
    layer_gradients: dict[tuple[CallKey, str], Array] = field(default_factory=dict)
    """The gradient of each call's first "input" and "output"."""


def observe(
    tracer: Tracer,
    model: Module,
    inputs: Inputs,
    training: bool,
    depth: Depth = "outputs",
    in_float64: bool = False,
) -> Observation:
    """Call the original or its port, and leave it as it was."""
    seen, outputs, autograd = Observation(), {}, backend().autograd
    differentiates = depth in ("gradients", "layers") and tracer.has_backward(training)
    entries = named_tensors(model) if depth in ("gradients", "layers") else {}

    def add_output(where: str, output: Tensor) -> Name:
        outputs[where] = output
        return Name(where)

    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(restored(model, training))
        stack.enter_context(widened(model) if in_float64 else contextlib.nullcontext())
        stack.enter_context(autograd.no_grad() if depth == "inference" else autograd.recording())
        if depth == "layers":
            stack.enter_context(Patches(model, functools.partial(_watch_layers, seen)))
        leaves = {name: _leaf(x, tracer, in_float64) for name, x in inputs.items()}
        with tracer.comparing(training, in_float64):
            result = tracer.example.call({name: _copy(x) for name, x in leaves.items()}, model)
            pattern_of(result, "result", add_output)
            seen.outputs = {where: to_numpy(x) for where, x in outputs.items()}
            if differentiates:
                held = {
                    n: each.slot.tensor for n, each in entries.items() if each.slot.is_parameter
                }
                for name, values in _gradients(tracer, outputs, leaves | held).items():
                    seen.gradients[name] = (
                        neutral(entries[name], values) if name in held else values
                    )
        buffers = (
            (name, each.slot) for name, each in entries.items() if not each.slot.is_parameter
        )
        seen.buffers = {name: to_numpy(slot.table.get(slot.key)) for name, slot in buffers}
    return seen


def observe_original(
    tracer: Tracer,
    inputs: Inputs,
    training: bool,
    depth: Depth = "outputs",
    in_float64: bool = False,
) -> Observation:
    with reporting_failure(training):
        return observe(tracer, tracer.example.model, inputs, training, depth, in_float64)


@contextlib.contextmanager
def reporting_failure(training: bool) -> Iterator[None]:
    """Turn an error of the original's into `OriginalFails`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except SetupError:
        raise
    except Exception as error:  # the model's own code may raise anything
        line = line_of_error(error)
        raise OriginalFails(
            f"The model itself fails on the example in {MODES[training]} mode"
            f"{line and ', at '}{line}, with {first_line(error)}."
        ) from error


def _leaf(x: Tensor, tracer: Tracer, in_float64: bool) -> Tensor:
    tensors = backend().tensors
    leaf = tensors.clone(tensors.cast(x, "float64") if in_float64 and is_floating(x) else x)
    if is_floating(x) and tracer.example.inputs_take_gradients:
        backend().autograd.set_requires_grad(leaf, True)
    return leaf


def _copy(x: Any) -> Any:
    """A copy that the model may change in place, and through which gradients flow."""
    return x * 1 if is_floating(x) else x


def _gradients(tracer: Tracer, outputs: Inputs, sources: Mapping[str, Tensor]) -> dict[str, Array]:
    """Differentiate a fixed random mix of the outputs, in which no error can cancel."""
    tensors, needed = backend().tensors, backend().autograd.requires_grad
    first = {id(x): (name, x) for name, x in reversed([*sources.items()]) if needed(x)}
    sources = dict(reversed([*first.values()]))
    ends = [x for x in outputs.values() if is_floating(x) and needed(x)]
    found: Any = [None] * len(sources)
    if ends and sources:
        draw = np.random.default_rng(0).standard_normal
        weights = [tensor(draw(tuple(x.shape)), tensors.dtype(x), tensors.device(x)) for x in ends]
        found = tracer.gradients(ends, weights, list(sources.values()))
    return {
        name: np.zeros(x.shape, "float32") if gradient is None else to_numpy(gradient)
        for (name, x), gradient in zip(sources.items(), found, strict=True)
    }


def _watch_layers(seen: Observation, patches: Patches) -> None:
    calls: Counter[str] = Counter()
    autograd = backend().autograd

    def watch(key: tuple[CallKey, str], found: list[Tensor]) -> None:
        def keep(gradient: Tensor) -> None:
            seen.layer_gradients[key] = to_numpy(gradient)

        if found and autograd.requires_grad(found[0]) and not autograd.is_leaf(found[0]):
            autograd.observe(found[0], keep)

    def call(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        key = name, calls[name]
        calls[name] += 1
        watch((key, "input"), tensors_in((args, kwargs)))
        # On a copy, the gradient is seen before any hook that the layer put on its result.
        result = tree_map(_copy, forward(*args, **kwargs))
        if found := tensors_in(result):
            seen.layer_outputs[key] = to_numpy(found[0])
        watch((key, "output"), found)
        return result

    for layer, name in layer_names(patches.model).items():
        if walking.is_callable(layer):
            patches.wrap(layer, functools.partial(call, name))
