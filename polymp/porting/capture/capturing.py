"""From a model and an example call to a verified program."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from polymp._version import __version__
from polymp.errors import SetupError
from polymp.interfaces.types import Array, Module
from polymp.native import walking
from polymp.native.arrays import exact_array
from polymp.porting import reading, writing
from polymp.porting.building import build
from polymp.porting.capture.assembling import Assembly
from polymp.porting.capture.conditions import limits
from polymp.porting.capture.defaults import with_optional_inputs
from polymp.porting.capture.example import Inputs, resized
from polymp.porting.capture.graph import TracedCall
from polymp.porting.capture.observing import OriginalFails, observe_original
from polymp.porting.capture.refusals import MODES, refusal
from polymp.porting.capture.restoring import restored
from polymp.porting.capture.splitting import split
from polymp.porting.capture.tensors import ModelTensors
from polymp.porting.capture.tracer import NeedsFixedSizes, Tracer
from polymp.porting.capture.trials import Trials
from polymp.porting.capture.verifying import check_stateless, verify
from polymp.porting.folder import Capture
from polymp.porting.program import Layer, Program, Signature, TensorInfo
from polymp.porting.sample import ROUNDING, relative_gap, sample_of
from polymp.registry import backend
from polymp.support import storage

Progress = Callable[[str], None]
_EVALUATION_ALONE = (
    "If only training mode needs this, port evaluation mode alone: pass evaluation_only=True, or "
    "--evaluation-only."
)


def capture(tracer: Tracer, progress: Progress) -> Capture:
    example = tracer.example
    ModelTensors(example.model)  # refuses what no folder can hold, before anything slow
    # A size of 1 is fixed, so a batch of one row is captured as two if the model allows.
    rows = {(name, 0): 2 for name, x in example.inputs.items() if tuple(x.shape[:1]) == (1,)}
    if (next(iter(example.inputs)), 0) in rows:
        with contextlib.suppress(SetupError):
            return _capture(tracer, resized(example.inputs, rows), progress)
    return _capture(tracer, example.inputs, progress)


def read_back(program: Program) -> Program:
    """Pass the program through its text, so that what is verified is what will be loaded."""
    try:
        storage.check_depth(content := json.loads(writing.to_text(program)))
    except RecursionError:
        raise NeedsFixedSizes(
            "The model cannot be ported: its formulas for sizes nest too deeply."
        ) from None
    return reading.from_json(content, "The captured program")


def _capture(tracer: Tracer, inputs: Inputs, progress: Progress) -> Capture:
    example = tracer.example
    try:
        observe_original(tracer, inputs, example.modes[0])
    except OriginalFails:  # some models set `requires_grad` on their input, which must be a leaf
        example.inputs_take_gradients = False
        observe_original(tracer, inputs, example.modes[0])
    outputs = observe_original(tracer, inputs, training=False).outputs
    check_stateless(tracer, inputs, example.modes[0])
    for example.frees in ("all", "rows"):
        with contextlib.suppress(NeedsFixedSizes):
            return _verified(tracer, inputs, outputs, progress)
        progress("Some sizes cannot stay free, so they are fixed")
    example.frees = "none"
    return _verified(tracer, inputs, outputs, progress)


def _verified(
    tracer: Tracer, inputs: Inputs, outputs: Mapping[str, Array], progress: Progress
) -> Capture:
    example, stock, tensors = (
        tracer.example,
        _stock_layers(tracer),
        ModelTensors(tracer.example.model),
    )
    traces = _traces(tracer, inputs, tensors, stock, progress)
    program = read_back(_program(tracer, traces, inputs, tensors, stock))
    arrays = {name: tensors.array(name) for name in tensors.values}
    port = build(_without_limits(program, example.may_be_none), arrays.__getitem__)
    trials = Trials(tracer, port, program.signature, bool(program.inner_conditions))
    progress("Comparing with the original at the example's size")
    line, took_float64 = verify(tracer, port, inputs, "the example's size")
    checked = [line]
    progress("Comparing with the original at other sizes")
    if second := trials.second_size(inputs):
        try:
            checked.append(verify(tracer, port, second, "a second size")[0])
        except SetupError as error:  # the trace holds only for the example's sizes
            raise NeedsFixedSizes(str(error)) from error
    trials.try_smallest_sizes(inputs)
    trace = functools.partial(_trace, tracer, False, tensors, stock)
    with_optional_inputs(trials, second or inputs, trace, traces[False])
    if not trials.allows(example.inputs):
        raise SetupError("The model cannot be ported: the port excludes the example's own sizes.")
    sample = sample_of({name: exact_array(x) for name, x in inputs.items()}, [*outputs.values()])
    if took_float64:
        exact = observe_original(tracer, inputs, False, in_float64=True).outputs
        gaps = map(relative_gap, outputs.values(), exact.values())
        sample[ROUNDING] = np.array([max(filter(np.isfinite, gaps), default=0.0)])
    return Capture(read_back(replace(program, signature=trials.signature)), arrays, sample, checked)


def _without_limits(program: Program, optional: Collection[str]) -> Program:
    """The trials find the limits of the signature, so the port that they call has none."""
    inputs = {
        name: replace(each, optional=name in optional)
        for name, each in program.signature.inputs.items()
    }
    return replace(program, signature=replace(program.signature, inputs=inputs, conditions=()))


def _traces(
    tracer: Tracer,
    inputs: Inputs,
    tensors: ModelTensors,
    stock: Collection[Module],
    progress: Progress,
) -> dict[bool, TracedCall]:
    traces = {}
    for training in reversed(tracer.example.modes):
        progress(f"Capturing {MODES[training]} mode")
        try:
            traces[training] = _trace(tracer, training, tensors, stock, inputs)
        except SetupError as error:
            if training:
                error.args = (f"{error}\n{_EVALUATION_ALONE}",)
            raise
    return traces


def _trace(
    tracer: Tracer, training: bool, tensors: ModelTensors, stock: Collection[Module], inputs: Inputs
) -> TracedCall:
    with restored(tracer.example.model, training):
        trace = tracer.trace(inputs, tensors, stock)
    if trace.problems:
        raise refusal(trace.problems)
    return trace


def _program(
    tracer: Tracer,
    traces: Mapping[bool, TracedCall],
    inputs: Inputs,
    tensors: ModelTensors,
    stock: Mapping[Module, Layer],
) -> Program:
    pieces = {training: split(trace, tensors) for training, trace in traces.items()}
    assembly, example = (
        Assembly(pieces.get(True), pieces[False], stock, tracer.container),
        tracer.example,
    )
    described, conditions = limits([*traces.values()], inputs)
    signature = Signature(example.parameters, example.positional, described, tuple(conditions))
    listed = {
        name: replace(info, settings=tracer.settings_of(tensors.values[name]))
        if isinstance(info, TensorInfo) and info.role in ("parameter", "frozen")
        else info
        for name, info in tensors.listed.items()
    }
    origin = {"polymp": __version__, backend().name: backend().version}
    return Program(tuple(assembly.classes), assembly.layers, listed, signature, origin)


def _stock_layers(tracer: Tracer) -> dict[Module, Layer]:
    """The layers that have a class in `polymp.nn`, unless the user has changed them."""
    model, has_hooks = tracer.example.model, backend().modules.has_hooks
    layers = walking.distinct_layers(model)[1:]
    plain = (each for each in layers if "forward" not in vars(each) and not has_hooks(each))
    forms = {
        each: tracer.stock_form(each) for each in plain if not walking.distinct_layers(each)[1:]
    }
    for training in tracer.example.modes:
        # A layer that `model.train()` leaves in evaluation mode is captured, so that it stays so.
        with restored(model, training):
            forms = {layer: form for layer, form in forms.items() if layer.training == training}
    return {layer: form for layer, form in forms.items() if form}
