"""Writing a port as a saved model, which Paddle runs without polymp.

The program's evaluation mode is run once on a static graph, with Paddle's own function for each
step. A free size is a scalar value there.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from polymp.errors import SetupError
from polymp.native.arrays import tensor
from polymp.porting.building import build
from polymp.porting.capture.comparing import OUTPUT_TOLERANCE
from polymp.porting.capture.refusals import first_line
from polymp.porting.capture.trials import other_sizes
from polymp.porting.checking import first_name
from polymp.porting.folder import ModelFolder
from polymp.porting.interpreter import assign, without
from polymp.porting.program import (
    INCREMENT,
    REQUIRE,
    Alias,
    Body,
    ByMode,
    Formula,
    Group,
    Layer,
    Name,
    Size,
    Step,
    Stored,
    Value,
    joined,
    names_read,
)  # fmt: skip
from polymp.porting.sample import inputs_of, outputs_of, relative_gap
from polymp.support import storage
from polymp.support.tree import tree_leaves
from polymp_paddle.inference.functions import formula, is_value, size_of
from polymp_paddle.inference.layers import FUNCTIONS, stock_layer

_FILES = "inference.json", "inference.pdiparams", "inference.pdiparams.info"
_TRIED_SIZES = 4


def export(port: ModelFolder, folder: Path, overwrite: bool) -> list[str]:
    """Write the folder only if Paddle then gives the port's outputs from it."""
    storage.check_replaceable(folder, overwrite, _FILES)
    graph = _Graph(port)
    specs = [
        paddle.static.InputSpec([*each.shape], each.dtype, name)
        for name, each in graph.inputs.items()
    ]
    with (
        storage.atomic_output(folder.resolve(), overwrite, _FILES) as draft,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        draft.mkdir()
        try:
            static = paddle.jit.to_static(graph, input_spec=[specs], full_graph=True)
            paddle.jit.save(static, str(draft / "inference"))
        except Exception as error:  # Paddle wraps what was raised in an error of its own
            raise (
                graph.failure or SetupError(f"Paddle cannot save the port: {first_line(error)}.")
            ) from error
        return list(_checks(port, graph.inputs, paddle.jit.load(str(draft / "inference"))))


class _Graph(paddle.nn.Layer):
    """The inputs that only add results, such as labels, are left out."""

    def __init__(self, port: ModelFolder) -> None:
        super().__init__()
        self._port, self._program = port, port.program
        every = self._program.signature.inputs
        self.inputs = {name: x for name, x in every.items() if x.default or not x.optional}
        self.failure: SetupError | None = None
        self.weights = paddle.nn.ParameterList()
        self._places: dict[str, int] = {}
        for name, info in self._program.tensors.items():
            if not isinstance(info, Alias):
                self._places[name] = len(self._places)
                self.weights.append(paddle.nn.Parameter(tensor(port.read(name), info.dtype), False))
        self._conditions: list[Any] = []

    def forward(self, inputs: list[Any]) -> Any:
        return self._outputs(inputs)

    @paddle.jit.not_to_static
    def _outputs(self, inputs: list[Any]) -> list[Any]:
        signature, scope = self._program.signature, dict(zip(self.inputs, inputs, strict=True))
        applying = (x for x in signature.conditions if scope.keys() >= set(names_read(x)))
        self._conditions = [self._value(each, "", scope) for each in applying]
        body = without(self._body("", 0)[1], signature.inputs.keys() - scope.keys())
        results = tree_leaves(self._run(body, "", scope))
        outputs = [paddle.assign(x) for x in results if is_value(x)]  # or equal ones are saved once
        if conditions := [paddle.reshape(each, []) for each in self._conditions if is_value(each)]:
            # An assertion would be pruned. This reshape fails unless all hold, and is needed.
            count = 2 - paddle.all(paddle.stack(conditions)).astype("int64")
            one = paddle.ones([1], outputs[0].dtype).reshape([count]).reshape([])
            outputs[0] = outputs[0] * one
        return outputs

    def _body(self, name: str, variant: int) -> tuple[tuple[str, ...], Body]:
        layer = self._program.layers[name]
        assert isinstance(layer, Layer)
        forward = self._program.classes[int(layer.kind)].forwards[variant]
        assert forward.evaluation is not None
        return forward.inputs, forward.evaluation

    def _run(self, body: Body, layer: str, scope: dict[str, Any]) -> Any:
        for step in body.steps:
            try:
                assign(scope, step.target, self._step(step, layer, scope))
            except Exception as error:
                reason = (
                    "it has no such function"
                    if step.function not in FUNCTIONS
                    else first_line(error)
                )
                message = (
                    f"Paddle cannot save {step.function}, in {layer or 'the model'}: {reason}."
                )
                self.failure = self.failure or SetupError(message)
                raise
        return self._value(body.result, layer, scope)

    def _step(self, step: Step, layer: str, scope: dict[str, Any]) -> Any:
        args = [self._value(each, layer, scope) for each in step.args]
        if step.variant is not None:
            called = self._program.layers[
                name := first_name(self._program, joined(layer, step.function))
            ]
            assert isinstance(called, Layer)
            if isinstance(called.kind, str):
                options = {key: self._value(each, "", {}) for key, each in called.options}
                return stock_layer(called.kind, options, lambda key: self._stored(name, key), *args)
            inputs, body = self._body(name, step.variant)
            return self._run(body, name, dict(zip(inputs, args, strict=True)))
        if step.function in (REQUIRE, INCREMENT):
            return self._conditions.extend(args * (step.function == REQUIRE))
        options = {key: self._value(each, layer, scope) for key, each in step.options}
        return FUNCTIONS[step.function](*args, **options)

    def _value(self, value: Value, layer: str, scope: dict[str, Any]) -> Any:
        match value:
            case Name(name):
                return scope[name]
            case Size(name, dim):
                return size_of(scope[name], dim)
            case Stored(path):
                owner, _, key = joined(layer, path).rpartition(".")
                return self._stored(first_name(self._program, owner), key)
            case Formula(symbol, left, right):
                return formula(
                    symbol, self._value(left, layer, scope), self._value(right, layer, scope)
                )
            case ByMode(_, evaluation):
                return self._value(evaluation, layer, scope)
            case Group(_, items):
                return [self._value(each, layer, scope) for each in items]
        return value

    def _stored(self, layer: str, key: str) -> Any:
        name = joined(layer, key)
        name = listed.of if isinstance(listed := self._program.tensors.get(name), Alias) else name
        return self.weights[self._places[name]] if name in self._places else None


def _checks(port: ModelFolder, taken: Mapping[str, Any], saved: Any) -> Iterator[str]:
    signature, model = port.program.signature, build(port.program, port.read)
    first = {k: x for k, x in inputs_of(signature, port.sample()).items() if k in taken}
    current, expected = first, outputs_of(model, signature, first)
    cases = [(first, expected)]
    free = [(name, dim) for name, x in taken.items() for dim, n in enumerate(x.shape) if n is None]
    for size in dict.fromkeys(first[name].shape[dim] for name, dim in free):
        for other in list(other_sizes(size))[:_TRIED_SIZES]:
            trial = dict(current)
            for name, dim in (each for each in free if first[each[0]].shape[each[1]] == size):
                trial[name] = np.take(trial[name], np.arange(other) % size, dim)
            with contextlib.suppress(Exception):  # the port does not cover that size either
                current, cases[1:] = trial, [(trial, outputs_of(model, signature, trial))]
                break
    for inputs, expected in cases:
        at = ", ".join(f"{name} {list(x.shape)}" for name, x in inputs.items())
        try:
            found = [
                x.numpy()
                for x in tree_leaves(saved(*(tensor(x, x.dtype) for x in inputs.values())))
            ]
        except Exception as error:
            raise SetupError(f"At {at}, the saved model fails with {first_line(error)}.") from error
        pairs = zip(found, expected, strict=True)
        gap = max(relative_gap(x, y) if x.shape == y.shape else np.inf for x, y in pairs)
        if gap > OUTPUT_TOLERANCE:
            raise SetupError(
                f"At {at}, the saved model's outputs differ from the port's by {gap:.1e}."
            )
        yield f"At {at}, paddle.jit.load gives outputs that differ from the port's by {gap:.1e}."
