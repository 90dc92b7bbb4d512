"""From a model and an example call to a verified program."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from polymp._version import __version__
from polymp.errors import SetupError
from polymp.native.arrays import exact_array
from polymp.porting import reading, writing
from polymp.porting.building import build
from polymp.porting.folder import Capture
from polymp.porting.program import Layer, Program, Signature
from polymp.porting.sample import sample_of
from polymp_torch.capture import private, shape_expression_limits
from polymp_torch.capture.assembling import Assembly
from polymp_torch.capture.conditions import limits
from polymp_torch.capture.example import Example, Inputs, resized
from polymp_torch.capture.exporting import export
from polymp_torch.capture.refusals import refusal
from polymp_torch.capture.restoring import restored
from polymp_torch.capture.splitting import split
from polymp_torch.capture.stock import stock_form
from polymp_torch.capture.tensors import ModelTensors
from polymp_torch.capture.tracing import trace_of
from polymp_torch.capture.trials import Trials
from polymp_torch.capture.verifying import MODES, OriginalFails, observe_original, verify

Progress = Callable[[str], None]


def capture_model(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], progress: Progress
) -> Capture:
    """Implement `BackendSpec.model_capture`."""
    example = Example(private.uncompiled(model), args, kwargs)
    ModelTensors(example.model)  # refuses what no folder can hold, before anything slow
    # Export fixes every size of 1, so a batch of one row is captured as two if the model allows.
    rows = {(name, 0): 2 for name, x in example.inputs.items() if x.shape[:1] == (1,)}
    if (next(iter(example.inputs)), 0) in rows:
        with contextlib.suppress(SetupError):
            return _capture(example, resized(example.inputs, rows), progress)
    return _capture(example, example.inputs, progress)


def _capture(example: Example, inputs: Inputs, progress: Progress) -> Capture:
    try:
        observe_original(example, inputs, training=True)
    except OriginalFails:  # some models set `requires_grad` on their input, which must be a leaf
        example.inputs_take_gradients = False
        observe_original(example, inputs, training=True)
    outputs = observe_original(example, inputs, training=False).outputs
    tensors = ModelTensors(example.model)
    try:
        program = _program(example, inputs, tensors, progress)
    except shape_expression_limits.IntricateSizes:
        progress("The model's formulas for sizes are too intricate, so only the batch's stays free")
        example.frees_only_rows = True
        program = _program(example, inputs, tensors, progress)
    arrays = {name: _array(tensor) for name, tensor in tensors.values.items()}
    port: Any = build(_read_back(_without_limits(program, example)), arrays.__getitem__)
    trials = Trials(port, example, program.signature)
    progress("Comparing with the original at the example's size")
    checked = [verify(port, example, inputs, "the example's size")]
    progress("Comparing with the original at other sizes")
    if second := trials.second_size(inputs):
        checked.append(verify(port, example, second, "a second size"))
    trials.try_smallest_sizes(inputs)
    trials.try_leaving_out(second or inputs)
    if not trials.allows(example.inputs):
        raise SetupError("The model cannot be ported: the port excludes the example's own sizes.")
    sample = sample_of({k: _array(x) for k, x in inputs.items()}, [*map(_array, outputs.values())])
    return Capture(
        _read_back(replace(program, signature=trials.signature)), arrays, sample, checked
    )


def _without_limits(program: Program, example: Example) -> Program:
    """The trials find the limits of the signature, so the port that they call has none."""
    inputs = {
        name: replace(each, optional=name in example.may_be_none)
        for name, each in program.signature.inputs.items()
    }
    return replace(program, signature=replace(program.signature, inputs=inputs, conditions=()))


def _program(
    example: Example, inputs: Inputs, tensors: ModelTensors, progress: Progress
) -> Program:
    model, stock, traces = example.model, _stock_layers(example.model), []
    for training in (True, False):
        progress(f"Capturing {MODES[training]} mode")
        with restored(model):
            model.train(training)
            traces.append(trace_of(model, export(example, inputs), inputs, stock))
    if problems := [problem for trace in traces for problem in trace.problems]:
        raise refusal(problems)
    assembly = Assembly(split(traces[0], tensors), split(traces[1], tensors), stock)
    described, conditions = limits(traces, inputs)
    signature = Signature(example.parameters, example.positional, described, tuple(conditions))
    origin = {"polymp": __version__, "torch": str(torch.__version__)}
    program = Program(tuple(assembly.classes), assembly.layers, tensors.listed, signature, origin)
    shape_expression_limits.check_program(program)
    return program


def _stock_layers(model: torch.nn.Module) -> dict[torch.nn.Module, Layer]:
    """A layer that `model.train()` leaves in evaluation mode is captured, so that it stays so."""
    forms = {layer: stock_form(layer) for layer in list(model.modules())[1:]}
    for training in (True, False):
        with restored(model):
            model.train(training)
            forms = {layer: form for layer, form in forms.items() if layer.training == training}
    return {layer: form for layer, form in forms.items() if form}


def _read_back(program: Program) -> Program:
    """Pass the program through its text, so that what is verified is what will be loaded."""
    return reading.from_json(json.loads(writing.to_text(program)), "The captured program")


def _array(tensor: torch.Tensor) -> Any:
    """Share the tensor's memory where NumPy can, since a model's weights may be large."""
    return exact_array(tensor) if tensor.dtype == torch.bfloat16 else tensor.numpy(force=True)
