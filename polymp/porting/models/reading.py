"""Reading a program from JSON. Every field has one type, and an unknown field is an error."""

from __future__ import annotations

import keyword
import reprlib
from collections.abc import Collection
from typing import Any, TypeVar

from polymp.errors import SetupError
from polymp.interfaces.types import DTYPES
from polymp.porting.models.checking import DEEPEST_LAYER, Damaged, check_program, located
from polymp.porting.models.program import (
    OPERATORS,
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
    Signature,
    Size,
    Step,
    Stored,
    Target,
    TensorInfo,
    Value,
)
from polymp.porting.models.writing import FORMAT, VERSION

_Kind = TypeVar("_Kind")
_LONGEST_NAME = 1000


def from_json(content: dict[str, Any], origin: str) -> Program:
    """Return the program, checked as a whole. Messages call its file `origin`."""
    if content.get("format") != FORMAT:
        raise SetupError(f"{origin} is not a model that polymp.save_model wrote.")
    version = content.get("version")
    if type(version) is int and version > VERSION:
        raise SetupError(
            f"{origin} has format version {version}, but this polymp reads only up to {VERSION}. "
            "Upgrade polymp."
        )
    try:
        program = _program(content)
        check_program(program)
    except Damaged as error:
        raise SetupError(f"{origin} is damaged: {error}. Copy or port it again.") from None
    return program


def is_identifier(name: str) -> bool:
    """Whether source code can use the name as it is."""
    is_plain = name.isascii() and name.isidentifier() and not name.startswith("__")
    return is_plain and not keyword.iskeyword(name) and len(name) <= _LONGEST_NAME


def _program(content: dict[str, Any]) -> Program:
    _fields(content, "format version origin signature classes layers tensors")
    _one_of(_typed(content["version"], int), [VERSION])
    classes, layers, tensors = [], {}, {}
    for index, each in enumerate(_typed(content["classes"], list)):
        with located(f"class {index}"):
            classes.append(_class(each))
    for name, each in _typed(content["layers"], dict).items():
        with located(f"layer {reprlib.repr(name)}"):
            layers[name and _path(name)] = _layer(each)
    for name, each in _typed(content["tensors"], dict).items():
        with located(f"tensor {reprlib.repr(name)}"):
            tensors[_path(name)] = _tensor(each)
    with located("the signature"):
        signature = _signature(content["signature"])
    origin = {key: _typed(text, str) for key, text in _typed(content["origin"], dict).items()}
    return Program(tuple(classes), layers, tensors, signature, origin)


def _signature(content: Any) -> Signature:
    _fields(content, "parameters positional inputs conditions")
    inputs = {_name(name): _input(each) for name, each in _typed(content["inputs"], dict).items()}
    conditions = tuple(_typed(each, Formula) for each in _values(content["conditions"]))
    parameters = dict(_options(content["parameters"]))
    return Signature(parameters, _count(content["positional"]), inputs, conditions)


def _input(content: Any) -> Input:
    _fields(content, "dtype shape", "optional fill")
    shape = tuple(None if size is None else _count(size) for size in _typed(content["shape"], list))
    fill = None
    if "fill" in content:
        _fields(content["fill"], "value like")
        fill = _one_of(_count(content["fill"]["value"]), (0, 1)), _name(content["fill"]["like"])
    optional = _typed(content.get("optional", False), bool)
    return Input(_one_of(content["dtype"], DTYPES), shape, optional, fill)


def _class(content: Any) -> LayerClass:
    _fields(content, "name", "container forwards")
    forwards = tuple(map(_forward, _typed(content.get("forwards", []), list)))
    container = _one_of(content.get("container"), (None, "list", "dict"))
    return LayerClass(_name(content["name"]), forwards, container)


def _forward(content: Any) -> Forward:
    is_shared = "body" in _typed(content, dict)
    _fields(content, "inputs", "body" if is_shared else "training evaluation")
    bodies = {key: _body(body) for key, body in content.items() if key != "inputs"}
    if not bodies:
        raise Damaged("a forward has no body")
    training, evaluation = (bodies.get("body", bodies.get(m)) for m in ("training", "evaluation"))
    return Forward(tuple(map(_name, _typed(content["inputs"], list))), training, evaluation)


def _body(content: Any) -> Body:
    _fields(content, "steps result")
    return Body(tuple(map(_step, _typed(content["steps"], list))), _value(content["result"]))


def _step(content: Any) -> Step:
    if "layer" in _typed(content, dict):
        _fields(content, "to layer", "variant args")
        function, variant = _path(content["layer"]), _count(content.get("variant", 0))
    else:
        _fields(content, "to function", "args options")
        function, variant = _typed(content["function"], str), None
    args, options = _values(content.get("args", [])), _options(content.get("options", {}))
    return Step(_target(content["to"]), function, args, options, variant)


def _target(content: Any) -> Target:
    return tuple(map(_target, content)) if isinstance(content, list) else _name(content)


def _layer(content: Any) -> Layer | Alias:
    if "alias" in _typed(content, dict):
        return _alias(content)
    _fields(content, "kind", "options training")
    kind = content["kind"] if isinstance(content["kind"], str) else _count(content["kind"])
    training = _typed(content.get("training", False), bool)
    return Layer(kind, _options(content.get("options", {})), training)


def _tensor(content: Any) -> TensorInfo | Alias:
    if "alias" in _typed(content, dict):
        return _alias(content)
    _fields(content, "role dtype shape checksum")
    role = _one_of(content["role"], ("parameter", "frozen", "buffer", "constant"))
    shape = tuple(map(_count, _typed(content["shape"], list)))
    return TensorInfo(role, _one_of(content["dtype"], DTYPES), shape, _count(content["checksum"]))


def _alias(content: Any) -> Alias:
    _fields(content, "alias")
    return Alias(_path(content["alias"]))


def _value(content: Any) -> Value:
    if isinstance(content, list):
        return Group("list", _values(content))
    if not isinstance(content, dict):
        literal: Value = content
        return literal
    match [*content.items()]:
        case [("name", name)]:
            return Name(_name(name))
        case [("stored", path)]:
            return Stored(_path(path))
        case [("size", [name, dim])]:
            return Size(_name(name), _count(dim))
        case [("by_mode", [training, evaluation])]:
            return ByMode(_value(training), _value(evaluation))
        case [("float", "inf" | "-inf" | "nan" as text)]:
            return float(text)
        case [("tuple", items)]:
            return Group("tuple", _values(items))
        case [("dict", dict(items))]:
            return Group("dict", _values([*items.values()]), tuple(items))
        case [("namedtuple", dict(items))]:
            return Group("namedtuple", _values([*items.values()]), tuple(map(_name, items)))
        case [(operator, [left, right])] if operator in OPERATORS:
            return Formula(operator, _value(left), _value(right))
    raise Damaged(f"{reprlib.repr(content)} is no value")


def _values(content: Any) -> tuple[Value, ...]:
    return tuple(map(_value, _typed(content, list)))


def _options(content: Any) -> tuple[tuple[str, Value], ...]:
    return tuple((_name(key), _value(each)) for key, each in _typed(content, dict).items())


def _name(content: Any) -> str:
    name = _typed(content, str)
    if not is_identifier(name):
        raise Damaged(f"{reprlib.repr(name)} is no plain name")
    return name


def _path(content: Any) -> str:
    path = _typed(content, str)
    if len(path) > _LONGEST_NAME or path.count(".") > DEEPEST_LAYER or "" in path.split("."):
        raise Damaged(f"{reprlib.repr(path)} is no name of a layer or a tensor")
    return path


def _count(content: Any) -> int:
    count = _typed(content, int)
    if not 0 <= count < 2**63:
        raise Damaged(f"{reprlib.repr(count)} is out of range")
    return count


def _typed(content: Any, kind: type[_Kind]) -> _Kind:
    if type(content) is not kind:
        raise Damaged(f"{reprlib.repr(content)} is no {kind.__name__}")
    return content


def _one_of(content: Any, choices: Collection[Any]) -> Any:
    if content not in choices:
        raise Damaged(f"{reprlib.repr(content)} is none of {', '.join(map(str, choices))}")
    return content


def _fields(content: Any, required: str, optional: str = "") -> None:
    present = _typed(content, dict).keys()
    if missing := [key for key in required.split() if key not in present]:
        raise Damaged(f"the field {missing[0]} is missing")
    if unknown := present - {*required.split(), *optional.split()}:
        raise Damaged(f"the field {reprlib.repr(min(unknown))} is unknown")
