"""Making a port from a saved model.

The files have no attribute names, but each operator has the path of the classes that ran it, as in
"/Stem/Conv2D_1/". Those become the port's layers, and each weight goes to the first that uses it.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from polymp import nn
from polymp._version import __version__
from polymp.errors import SetupError
from polymp.interfaces.types import Array, Module
from polymp.native.arrays import tensor
from polymp.porting.building import build
from polymp.porting.capture.assembling import Assembly
from polymp.porting.capture.capturing import read_back
from polymp.porting.capture.example import unused_name
from polymp.porting.capture.graph import Call, TracedCall, Variable, needed_for
from polymp.porting.capture.nesting import Nesting
from polymp.porting.capture.refusals import first_line, refusal
from polymp.porting.capture.splitting import split
from polymp.porting.capture.tensors import ModelTensors, children
from polymp.porting.folder import Capture
from polymp.porting.program import Group, Input, Name, Program, Signature
from polymp.porting.sample import outputs_of, sample_of
from polymp_paddle.inference import files
from polymp_paddle.pir.folding import Numbers
from polymp_paddle.pir.lowering import Lowering
from polymp_paddle.pir.operators import Operator, Result

_KEYS = {"w_0": "weight", "b_0": "bias"}
_STATISTICS = {1: "running_mean", 2: "running_var"}  # by their position among a norm's inputs
_UNTRAINED = re.compile(r"_?(eager_tmp|generated_tensor|generated_var|constant_folding|tmp_)")
_TRIED_SIZES = 64, 32, 96, 224, 320, 8, 2
_DEEPEST, _LARGEST_SAMPLE = 32, 2**24


def port_of(path: Path) -> Capture:
    graph = files.read_graph(path)
    arrays = files.read_weights(path.with_suffix(".pdiparams"), dict(graph.weights.values()))
    try:
        trace, tensors = _Importer(graph, arrays).traced()
        program = read_back(_program(trace, tensors))
    except SetupError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise files.damaged(path, first_line(error)) from error
    values = {name: tensors.array(name) for name in tensors.values}
    expected = [graph_result.shape for graph_result in _fetched(graph)]
    inputs, outputs = _example(
        path, build(program, values.__getitem__), program.signature, expected
    )
    sizes = ", ".join(f"{name} {list(x.shape)}" for name, x in inputs.items())
    checked = (
        f"At {sizes}, the port runs and gives the saved shapes. Paddle's outputs were not at hand."
    )
    return Capture(program, values, sample_of(inputs, outputs), [checked])


class _Importer:
    def __init__(self, graph: files.SavedGraph, arrays: Mapping[str, Array]) -> None:
        self._graph, self._arrays = graph, arrays
        self._model = _new_layer("InferenceModel")
        self._layers = [
            self._layers_at(str(each.attributes.get("struct_name", ""))) for each in graph.operators
        ]
        self._sources: dict[str, Any] = {}
        self._root = Call(self._model, "", [])
        self._lowering = Lowering(Nesting(self._root))

    def traced(self) -> tuple[TracedCall, ModelTensors]:
        lowering, root = self._lowering, self._root
        lowering.values |= dict.fromkeys(self._graph.absent)
        outputs: dict[str, Variable] = {}
        entered: list[Module] = []
        for operator, layers in zip(self._graph.operators, self._layers, strict=True):
            while entered != layers[: len(entered)]:
                entered.pop()
                lowering.nesting.end((), ())
            for layer in layers[len(entered) :]:
                entered.append(layer)
                lowering.nesting.begin(layer, ())
            self._add_weights(operator, [self._model, *layers][-1])
            if operator.name in ("data", "feed"):
                name, (result,) = str(operator.attributes["name"]), operator.results
                root.arguments.append(
                    (unused_name(name, {"self", *dict(root.arguments)}), result.variable())
                )
                lowering.add_source(result.id, root.arguments[-1][1], False)
            elif operator.name == "fetch":
                outputs[f"output_{len(outputs)}"] = lowering.emit.tensor(
                    lowering.values[operator.inputs[0]]
                )
            else:
                lowering.lower(operator)
        if not (root.arguments and outputs):
            raise ValueError("the graph has no input or no output")
        root.results, names = list(outputs.values()), tuple(map(Name, outputs))
        root.keep(needed_for(root.results, root).__contains__)
        trace = TracedCall(root, outputs, Group("list", names) if names[1:] else names[0], [])
        if trace.problems:
            raise refusal(trace.problems)
        return trace, ModelTensors(self._model)

    def _layers_at(self, path: str) -> list[Module]:
        layers = [self._model]
        for step in list(filter(None, path.split("/")))[:_DEEPEST]:
            key = unused_name(step[0].upper() + step[1:], ())  # in capitals it hides no method
            if key not in children(layers[-1]):
                layers[-1].add_module(key, _new_layer(re.sub(r"(?<=.)_\d+$", "", key)))
            layers.append(children(layers[-1])[key])
        return layers[1:]

    def _add_weights(self, operator: Operator, layer: Module) -> None:
        for position, key in enumerate(operator.inputs):
            if key in self._graph.weights and key not in self._lowering.values:
                name, result = self._graph.weights[key]
                if name not in self._sources:
                    statistic = _STATISTICS.get(position) if "batch_norm" in operator.name else None
                    self._sources[name] = self._held(layer, name, result, statistic)
                self._lowering.add_source(result.id, self._sources[name], False)

    def _held(self, layer: Module, name: str, result: Result, statistic: str | None) -> Any:
        values = self._arrays[name]
        if "int" in result.dtype and values.size <= 8:  # such as a shape that was kept as a tensor
            return Numbers.of(values.tolist(), result.dtype)
        wish = statistic or _KEYS.get(name.rpartition(".")[2], name)
        key, held = unused_name(wish, dir(layer)), tensor(values, result.dtype)
        if statistic or "float" not in result.dtype or _UNTRAINED.match(name):
            layer.register_buffer(key, held)
        else:
            setattr(layer, key, held := nn.Parameter(held))
        return Variable(result.shape, result.dtype, stored=(key, held))


def _new_layer(name: str) -> Module:
    layer: Module = type(name, (nn.Module,), {})()
    layer.training = False
    return layer


def _fetched(graph: files.SavedGraph) -> list[Result]:
    return [result for each in graph.operators if each.name == "fetch" for result in each.results]


def _program(trace: TracedCall, tensors: ModelTensors) -> Program:
    """Both modes compute what was saved: norms keep their statistics, and nothing is dropped."""
    assembly = Assembly(split(trace, tensors), split(trace, tensors), {}, lambda layer: None)
    inputs = {
        name: Input(x.dtype, tuple(size if isinstance(size, int) else None for size in x.shape))
        for name, x in trace.root.arguments
    }
    signature = Signature({name: Name(name) for name in inputs}, len(inputs), inputs)
    classes = tuple(replace(each, layout="plain") for each in assembly.classes)
    return Program(classes, assembly.layers, tensors.listed, signature, {"polymp": __version__})


def _example(
    path: Path, port: Module, signature: Signature, expected: list[tuple[int, ...]]
) -> tuple[dict[str, Array], list[Array]]:
    """The files do not say which sizes work, so try the usual ones."""
    failures: list[tuple[Any, str]] = []
    random = np.random.default_rng(0)
    for rows, size in itertools.product((2, 1), _TRIED_SIZES):
        shapes = {
            name: [(size if dim else rows) if n is None else n for dim, n in enumerate(each.shape)]
            for name, each in signature.inputs.items()
        }
        if (
            shapes in [tried for tried, _ in failures]
            or max(map(np.prod, shapes.values())) > _LARGEST_SAMPLE
        ):
            continue
        inputs = {
            name: (random.standard_normal(shape) if "float" in dtype else np.ones(shape)).astype(
                dtype
            )
            for name, shape in shapes.items()
            for dtype in [signature.inputs[name].dtype]
        }
        try:
            outputs = outputs_of(port, signature, inputs)
        except (
            Exception
        ) as error:  # the frameworks' operators raise anything for a size they refuse
            failures.append((shapes, first_line(error)))
            continue
        found = [x.shape for x in outputs]
        if len(found) == len(expected) and all(map(_fits, found, expected)):
            return inputs, outputs
        failures.append((shapes, f"outputs of the shapes {found}, and not {expected}"))
    shapes, reason = failures[0] if failures else ({}, "inputs that are too large")
    raise SetupError(
        f"{path} is damaged, or runs at none of the usual sizes. {shapes} gives {reason}."
    )


def _fits(found: tuple[int, ...], saved: tuple[int, ...]) -> bool:
    return len(found) == len(saved) and all(
        n in (-1, 0, size) for size, n in zip(found, saved, strict=True)
    )
