"""Turning a program into JSON."""

from __future__ import annotations

import json
import math
import zlib
from typing import Any

from polymp.interfaces.weights import ParameterSettings
from polymp.porting.program import (
    Alias,
    Body,
    ByMode,
    Formula,
    Forward,
    Group,
    Input,
    Layer,
    LayerClass,
    Name,
    Program,
    Size,
    Step,
    Stored,
    TensorInfo,
    Value,
)

FORMAT, VERSION = "polymp model", 2
_ROW_STARTS = {"to", "kind", "role", "alias", "dtype"}


def to_text(program: Program) -> str:
    """Return the program as JSON, with a line for each step, layer and tensor."""
    return _formatted(to_json(program), "") + "\n"


def to_json(program: Program) -> dict[str, Any]:
    signature = program.signature
    content = {
        "format": FORMAT,
        "version": VERSION,
        "origin": dict(program.origin),
        "signature": {
            "parameters": {name: _value(value) for name, value in signature.parameters.items()},
            "positional": signature.positional,
            "inputs": {name: _input(each) for name, each in signature.inputs.items()},
            "conditions": [_value(condition) for condition in signature.conditions],
        },
        "classes": [_class(each) for each in program.classes],
        "layers": {name: _layer(layer) for name, layer in program.layers.items()},
        "tensors": {name: _tensor(tensor) for name, tensor in program.tensors.items()},
    }
    return content | {"checksum": checksum_of(content)}


def checksum_of(content: dict[str, Any]) -> int:
    """The CRC-32 of all other fields. Spacing and line endings do not change it."""
    return zlib.crc32(json.dumps({k: v for k, v in content.items() if k != "checksum"}).encode())


def _input(given: Input) -> dict[str, Any]:
    more = _set(optional=given.optional, default=_body(given.default))
    return {"dtype": given.dtype, "shape": given.shape} | more


def _class(kind: LayerClass) -> dict[str, Any]:
    forwards = [_forward(forward) for forward in kind.forwards]
    return {"name": kind.name} | _set(
        container=kind.container, layout=kind.layout, forwards=forwards
    )


def _forward(forward: Forward) -> dict[str, Any]:
    training, evaluation = _body(forward.training), _body(forward.evaluation)
    if training == evaluation:
        return {"inputs": forward.inputs, "body": training}
    return {"inputs": forward.inputs} | _set(training=training, evaluation=evaluation)


def _body(body: Body | None) -> dict[str, Any] | None:
    if body is None:
        return None
    return {"steps": [_step(step) for step in body.steps], "result": _value(body.result)}


def _step(step: Step) -> dict[str, Any]:
    head = {"to": step.target, "function" if step.variant is None else "layer": step.function}
    args, options = [*map(_value, step.args)], {key: _value(each) for key, each in step.options}
    return head | _set(variant=step.variant, args=args, options=options)


def _layer(layer: Layer | Alias) -> dict[str, Any]:
    if isinstance(layer, Alias):
        return {"alias": layer.of}
    options = {key: _value(value) for key, value in layer.options}
    return {"kind": layer.kind} | _set(options=options, training=layer.training)


def _tensor(tensor: TensorInfo | Alias) -> dict[str, Any]:
    if isinstance(tensor, Alias):
        return {"alias": tensor.of}
    fields = vars(tensor) | {"settings": vars(tensor.settings)}
    return {k: v for k, v in fields.items() if (k, v) != ("settings", vars(ParameterSettings()))}


def _value(value: Value) -> Any:
    match value:
        case Name(name):
            return {"name": name}
        case Stored(path):
            return {"stored": path}
        case Size(name, dim):
            return {"size": [name, dim]}
        case Formula(operator, left, right):
            return {operator: [_value(left), _value(right)]}
        case ByMode(training, evaluation):
            return {"by_mode": [_value(training), _value(evaluation)]}
        case Group("list", items):
            return [*map(_value, items)]
        case Group("tuple", items):
            return {"tuple": [*map(_value, items)]}
        case Group(kind, items, keys):
            return {kind: dict(zip(keys, map(_value, items), strict=True))}
        case float() if not math.isfinite(value):
            return {"float": str(value)}
    return value


def _set(**fields: Any) -> dict[str, Any]:
    """Leave out the fields that are empty, zero or false, which is their default."""
    return {key: value for key, value in fields.items() if value}


def _formatted(content: Any, indent: str) -> str:
    line, inner = json.dumps(content), indent + " "
    is_row = isinstance(content, dict) and next(iter(content), None) in _ROW_STARTS
    if is_row or len(line) <= 80 or not isinstance(content, (dict, list)):
        return line
    if isinstance(content, list):
        rows, brackets = [_formatted(item, inner) for item in content], "[]"
    else:
        rows = [f"{json.dumps(key)}: {_formatted(item, inner)}" for key, item in content.items()]
        brackets = "{}"
    return f"{brackets[0]}\n{inner}" + f",\n{inner}".join(rows) + f"\n{indent}{brackets[1]}"
