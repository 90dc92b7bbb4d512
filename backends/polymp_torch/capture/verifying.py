"""Holding a port to its original, and naming the layer at fault if they differ."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from polymp.errors import SetupError
from polymp_torch.capture import comparing
from polymp_torch.capture.comparing import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE
from polymp_torch.capture.example import Example, Inputs
from polymp_torch.capture.observing import Observation, observe
from polymp_torch.capture.refusals import first_line, layer_label, line_of_definition, line_of_error

MODES = {False: "evaluation", True: "training"}


@dataclass(frozen=True)
class _Check:
    subject: str
    gaps: Callable[[Observation, Observation], dict[str, float]]
    tolerance: float
    first_layer: Callable[[Observation, Observation], str]
    advice: str


_VALUES = _Check(
    "{}",
    lambda a, b: comparing.value_gaps(a.outputs | a.buffers, b.outputs | b.buffers),
    OUTPUT_TOLERANCE,
    comparing.first_differing_output,
    "Export records neither Python's own state and random numbers, nor a choice that the code "
    "makes because it is being exported. Compute the layer from its inputs and tensors alone.",
)
_GRADIENTS = _Check(
    "the gradient of {}",
    lambda a, b: comparing.gradient_gaps(a.gradients, b.gradients),
    GRADIENT_TOLERANCE,
    comparing.first_differing_gradient,
    "Export records neither the backward of a torch.autograd.Function nor a hook on a tensor. "
    "Write the layer with plain operators and detach(), as in x + (x.round() - x).detach().",
)


class OriginalFails(SetupError):
    """The original itself raises for these inputs, so there is nothing to compare with."""


def verify(port: torch.nn.Module, example: Example, inputs: Inputs, label: str) -> str:
    """Compare outputs, buffers and gradients in both modes, and return a line of the report."""
    at = f"{label} ({', '.join(f'{name} {list(x.shape)}' for name, x in inputs.items())})"
    gaps = [_gaps(port, example, inputs, training, at) for training in MODES]
    outputs, gradients = (max(each) for each in zip(*gaps, strict=True))
    return (
        f"At {at}, in both modes: outputs differ by {outputs:.1e} of their size, and gradients by "
        f"{gradients:.1e}."
    )


def observe_original(
    example: Example, inputs: Inputs, training: bool, gradients: bool = False
) -> Observation:
    try:
        return observe(example.model, example, inputs, training, gradients=gradients)
    except SetupError:
        raise
    except Exception as error:  # the model's own code may raise anything
        line = line_of_error(error)
        raise OriginalFails(
            f"The model itself fails on the example in {MODES[training]} mode"
            f"{line and ', at '}{line}, with {first_line(error)}."
        ) from error


def _gaps(
    port: torch.nn.Module, example: Example, inputs: Inputs, training: bool, at: str
) -> list[float]:
    opening = f"The model cannot be ported. In {MODES[training]} mode at {at},"
    expected = observe_original(example, inputs, training, gradients=True)
    try:
        found = observe(port, example, inputs, training, gradients=True)
    except Exception as error:
        raise SetupError(
            f"{opening} its port fails with {first_line(error)}. The model uses an operator in a "
            "way that polymp.ops does not cover; write that use in another way."
        ) from error
    largest = []
    for check in (_VALUES, _GRADIENTS):
        gaps = check.gaps(found, expected)
        largest.append(max(gaps.values(), default=0.0))
        if largest[-1] > check.tolerance:
            watched = [
                observe(each, example, inputs, training, gradients=True, layers=True)
                for each in (port, example.model)
            ]
            layer = example.model.get_submodule(name := check.first_layer(*watched))
            raise SetupError(
                f"{opening} {check.subject.format(max(gaps, key=gaps.__getitem__))} differs from "
                f"the original's by {largest[-1]:.1e} of its size. The first layer that differs "
                f"is {layer_label(name, layer)}{line_of_definition(layer)}. {check.advice}"
            )
    return largest
