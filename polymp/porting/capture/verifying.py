"""Holding a port to its original, and naming the layer at fault if they differ."""

from __future__ import annotations

import contextlib

from polymp.errors import SetupError
from polymp.interfaces.types import Module
from polymp.native.snapshot import Snapshot
from polymp.porting.capture import comparing
from polymp.porting.capture.comparing import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, value_gaps
from polymp.porting.capture.example import Inputs
from polymp.porting.capture.observing import (
    Observation,
    OriginalFails,
    observe,
    observe_original,
    reporting_failure,
)
from polymp.porting.capture.refusals import MODES, first_line, layer_label, line_of_definition
from polymp.porting.capture.restoring import restored
from polymp.porting.capture.tensors import layer_names, named_layers
from polymp.porting.capture.tracer import NeedsFixedSizes, Tracer
from polymp.registry import backend

_TOLERANCES = OUTPUT_TOLERANCE, GRADIENT_TOLERANCE


def verify(tracer: Tracer, port: Module, inputs: Inputs, label: str) -> tuple[str, bool]:
    """Compare each mode. Return a line of the report, and whether that took float64."""
    at = f"{label} ({', '.join(f'{name} {list(x.shape)}' for name, x in inputs.items())})"
    modes = tracer.example.modes
    results = [_verify_mode(tracer, port, inputs, training, at) for training in reversed(modes)]
    outputs, gradients, is_wide = (max(each) for each in zip(*results, strict=True))
    return (
        f"At {at}, in {'both modes' if modes[1:] else 'evaluation mode'}: outputs differ by "
        f"{outputs:.1e} of their size, and gradients by {gradients:.1e}"
        f"{', in float64 where float32 could not decide' if is_wide else ''}."
    ), is_wide


def check_stateless(tracer: Tracer, inputs: Inputs, training: bool) -> None:
    """Refuse a number that every call changes. Only the first call may set something up."""
    model, clone = tracer.example.model, backend().tensors.clone

    def call() -> None:
        with (
            reporting_failure(training),
            backend().autograd.recording(),
            tracer.comparing(training, False),
        ):
            tracer.example.call({name: clone(x) for name, x in inputs.items()})

    with restored(model, training):
        call()
        layers = {name or "model": vars(layer) for layer, name in layer_names(model).items()}
        before = Snapshot(False, (), **layers)
        call()
        for name, old, new in before.undo_changes():
            if {type(old), type(new)} <= {int, float}:
                raise SetupError(
                    f"The model cannot be ported: each call changes {name}, as from {old} to "
                    f"{new}, and a port would keep one value. Change it outside forward, and pass "
                    "it as a tensor."
                )


def _verify_mode(
    tracer: Tracer, port: Module, inputs: Inputs, training: bool, at: str
) -> tuple[float, float, bool]:
    """Return the largest gap in values and in gradients, and whether it took float64."""
    opening = f"The model cannot be ported. In {MODES[training]} mode at {at},"
    expected = observe_original(tracer, inputs, training, "gradients")
    try:
        gaps = _gaps(observe(tracer, port, inputs, training, "gradients"), expected)
    except Exception as error:
        raise NeedsFixedSizes(
            f"{opening} its port fails with {first_line(error)}. The model uses an operator in a "
            "way that polymp.ops does not cover; write that use in another way."
        ) from error
    is_wide, both = False, (port, tracer.example.model)
    if _exceeded(gaps) is not None:  # deep batch norms magnify rounding beyond any fair tolerance
        with contextlib.suppress(Exception):  # the model may not run in float64; then it is refused
            gaps = _gaps(*(observe(tracer, x, inputs, training, "gradients", True) for x in both))
            is_wide = True
    if (check := _exceeded(gaps)) is None:
        _check_inference(tracer, inputs, training, expected, opening)
        return max(gaps[0].values(), default=0.0), max(gaps[1].values(), default=0.0), is_wide
    first_layer = (comparing.first_differing_output, comparing.first_differing_gradient)[check]
    name = first_layer(*(observe(tracer, x, inputs, training, "layers", is_wide) for x in both))
    layer, worst = dict(named_layers(both[1]))[name], max(gaps[check], key=gaps[check].__getitem__)
    raise SetupError(
        f"{opening} {'the gradient of ' * check}{worst} differs from the original's by "
        f"{gaps[check][worst]:.1e} of its size. The first layer that differs is "
        f"{layer_label(name, layer)}{line_of_definition(layer)}. "
        f"{(tracer.lost_values, tracer.lost_gradients)[check]}"
    )


def _check_inference(
    tracer: Tracer, inputs: Inputs, training: bool, expected: Observation, opening: str
) -> None:
    with contextlib.suppress(OriginalFails):  # as one does that puts hooks on its tensors
        found = observe_original(tracer, inputs, training, "inference")
        if max(value_gaps(found.outputs, expected.outputs).values(), default=0) > OUTPUT_TOLERANCE:
            raise SetupError(
                f"{opening} it gives other outputs under no_grad, but a port has one forward for "
                "each mode. Branch on self.training instead."
            )


def _gaps(found: Observation, expected: Observation) -> list[dict[str, float]]:
    values = value_gaps(found.outputs | found.buffers, expected.outputs | expected.buffers)
    return [values, comparing.gradient_gaps(found.gradients, expected.gradients)]


def _exceeded(gaps: list[dict[str, float]]) -> int | None:
    """Return 0 if a value differs, or else 1 if a gradient does."""
    return next((at for at in (0, 1) if max(gaps[at].values(), default=0) > _TOLERANCES[at]), None)
