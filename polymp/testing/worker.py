"""A backend's worker: it builds each case's module, and records a pass in each mode."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import inspect
import os
import pickle
import random
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import polymp
from polymp.errors import SetupError
from polymp.interfaces.types import Module, Tensor
from polymp.native import roles, walking
from polymp.native.arrays import is_floating, tensor, to_numpy
from polymp.numerics import keyed
from polymp.registry import backend
from polymp.support.tree import tree_leaves
from polymp.testing.messages import MODES, Case, Report, Run, Weights, file_in_memory
from polymp.weight_files import values
from polymp.weights import entries


def serve(server: socket.socket) -> None:
    polymp.init()
    faulthandler.enable()  # after the framework has installed its own handlers
    while True:
        gc.collect()
        gc.freeze()  # a recording searches the live objects, of which imports leave many
        with (
            Connection(server.accept()[0].detach()) as connection,
            contextlib.suppress(EOFError, ConnectionError),
        ):
            connection.send_bytes(b"ready")
            seconds, folder, path, case = pickle.loads(connection.recv_bytes())
            faulthandler.dump_traceback_later(seconds, exit=True)  # it says where a case hangs
            try:
                os.chdir(folder)
                sys.path[:0] = [each for each in path if each not in sys.path]
                reply: Report | str = report_on(pickle.loads(case))
            except BaseException:  # such as pytest.skip
                reply = traceback.format_exc()
            faulthandler.cancel_dump_traceback_later()
            connection.send_bytes(pickle.dumps(reply, 4))


def report_on(case: Case) -> Report:
    # Equal weights by chance of the seed would mislead the pairing of a port's layers.
    mesh = polymp.init(seed=int(case.weights is not None))
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002 - for builders that use it
    module = case.build()
    if not isinstance(module, backend().modules.base):
        kind = f"{type(module).__module__}.{type(module).__qualname__}"
        raise SetupError(f"build returned a {kind}, which is no module of {backend().name}.")
    walking.move_(module, mesh.device)
    model = module if case.precision == "fp32" else polymp.PrecisionWrapper(module, case.precision)
    runs = {}
    for mode in MODES:
        model.train() if mode == "training" else model.eval()
        for layer in walking.distinct_layers(module):
            # Fused kernels have no backward pass in evaluation mode. Their dropout is off anyway.
            if roles.role_of(layer) == "recurrent" and roles.author_of(layer) == "framework":
                layer.train()
        weights = _exchange(module, case.weights[mode] if case.weights else {})
        runs[mode] = _run(model, case, weights, mode)
    layers = walking.first_names(module).items()
    return Report(runs, {name: _source(layer) for name, layer in layers})


def _run(model: Module, case: Case, weights: Weights, mode: str) -> Run:
    autograd, tensors = backend().autograd, backend().tensors
    for slot in walking.parameter_slots(model):
        autograd.set_grad(slot.tensor, None)
    inputs = [tensor(each) for each in case.inputs]
    floating = {number: x for number, x in enumerate(inputs) if is_floating(x)}
    for x in floating.values():
        autograd.set_requires_grad(x, True)
    with file_in_memory() as path:
        with polymp.record(model, path, overwrite=True) as recording:
            result = model(
                *(x * 1 if is_floating(x) else x for x in inputs)
            )  # leaves are read-only
            found = list(filter(tensors.is_tensor, tree_leaves(result)))
            if not found:
                raise SetupError(f"The module returned a {type(result).__name__} with no tensor.")
            outputs = list(map(to_numpy, found))
            ends = [x for x in found if is_floating(x) and autograd.requires_grad(x)]
            if ends:
                autograd.backward(ends, [_gradient(x, number) for number, x in enumerate(ends)])
            recording.step(float("nan"))
            if mode == "evaluation":  # where a layer may take another path without gradients
                with autograd.no_grad():
                    model(*map(tensor, case.inputs))
        trace = path.read_bytes()
    gradients = {number: autograd.grad(x) for number, x in floating.items()}
    by_input = {
        number: np.zeros(case.inputs[number].shape, "float32") if each is None else to_numpy(each)
        for number, each in gradients.items()
    }
    return Run(trace, weights, outputs, by_input)


def _gradient(output: Tensor, number: int) -> Tensor:
    """A varied gradient, in which no error can cancel."""
    tensors = backend().tensors
    varied = keyed.uniform(tuple(output.shape), number) * 2 - 1
    return tensor(varied, tensors.dtype(output), tensors.device(output))


def _exchange(module: Module, given: Weights) -> Weights:
    """Load those of the given weights that fit, and return all that the module then has."""
    weights = {}
    for entry, *_ in entries.by_tensor(entries.describe(module)).values():
        name, form = entry.name, entry.layer_form
        if name in given and given[name].shape == entry.shape:
            values.fill(entry.slot.tensor, form.from_neutral(given[name]))
            weights[name] = given[name]
        elif not entry.is_counter:
            weights[name] = form.to_neutral(to_numpy(entry.slot.tensor), entry.shape)
    return weights


def _source(layer: Any) -> str:
    code = getattr(inspect.unwrap(layer.forward), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "an unknown place"


if __name__ == "__main__":
    listening = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    serve(listening)
