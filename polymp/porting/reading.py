"""Reading a program from JSON. Every field has one type, and an unknown field is an error."""

from __future__ import annotations

import keyword
import reprlib
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from polymp.errors import SetupError
from polymp.interfaces.types import DTYPES
from polymp.interfaces.weights import ParameterSettings
from polymp.porting.checking import DEEPEST_LAYER, Damaged, check_program, located
from polymp.porting.program import (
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
    filled,
)
from polymp.porting.writing import FORMAT, VERSION, checksum_of
from polymp.weights.rules import STOCK_KINDS

_Kind = TypeVar("_Kind")
_LONGEST_NAME = 1000
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]


class _Object(msgspec.Struct, forbid_unknown_fields=True):
    """An object of the file. Its fields of type `Any` are values, which `_value` reads."""


class _Fill(_Object):
    """Format 1's only kind of default."""

    value: Literal[0, 1]
    like: str


class _Input(_Object):
    dtype: str
    shape: tuple[_Count | None, ...]
    optional: bool = False
    fill: _Fill | None = None
    default: _Body | None = None


class _Signature(_Object):
    parameters: dict[str, Any]
    positional: _Count
    inputs: dict[str, _Input]
    conditions: list[Any]


class _Step(_Object):
    to: Any
    function: str | None = None
    layer: str | None = None
    variant: _Count = 0
    args: tuple[Any, ...] = ()
    options: dict[str, Any] | None = None


class _Body(_Object):
    steps: list[_Step]
    result: Any


class _Forward(_Object):
    inputs: list[str]
    body: _Body | None = None
    training: _Body | None = None
    evaluation: _Body | None = None


class _Class(_Object):
    name: str
    container: Literal["list", "dict"] | None = None
    layout: str | None = None
    forwards: tuple[_Forward, ...] = ()


class _Layer(_Object):
    kind: str | _Count
    options: dict[str, Any] | None = None
    training: bool = False


class _Settings(_Object):
    lr_factor: _Amount = 1.0
    penalty: tuple[_Amount, _Amount] | None = None
    is_clipped: bool = True


class _Tensor(_Object):
    role: Literal["parameter", "frozen", "buffer", "constant"]
    dtype: str
    shape: tuple[_Count, ...]
    checksum: _Count
    settings: _Settings = msgspec.field(default_factory=_Settings)


class _File(_Object):
    format: str
    version: Literal[1, 2]
    origin: dict[str, str]
    signature: _Signature
    classes: list[_Class]
    layers: dict[str, dict[str, Any]]
    tensors: dict[str, dict[str, Any]]
    checksum: int | None = None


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
        file = _typed(content, _File)
        if file.checksum != (None if file.version == 1 else checksum_of(content)):
            raise Damaged("it has changed since it was written")
        program = _program(file)
        check_program(program)
    except Damaged as error:
        raise SetupError(f"{origin} is damaged: {error}. Copy or port it again.") from None
    return program


def _program(file: _File) -> Program:
    classes, layers, tensors = [], {}, {}
    for index, kind in enumerate(file.classes):
        with located(f"class {index}"):
            forwards = tuple(map(_forward, kind.forwards))
            if kind.layout not in (None, *STOCK_KINDS):
                raise Damaged("its layout is unknown")
            classes.append(LayerClass(_name(kind.name), forwards, kind.container, kind.layout))
    for name, each in file.layers.items():
        with located(f"layer {reprlib.repr(name)}"):
            layers[name and _path(name)] = _alias(each) or _layer(_typed(each, _Layer))
    for name, each in file.tensors.items():
        with located(f"tensor {reprlib.repr(name)}"):
            tensors[_path(name)] = _alias(each) or _tensor(_typed(each, _Tensor))
    with located("the signature"):
        return Program(tuple(classes), layers, tensors, _signature(file.signature), file.origin)


def _signature(read: _Signature) -> Signature:
    inputs = {_name(name): _input(each) for name, each in read.inputs.items()}
    conditions = tuple(each for each in _values(read.conditions) if isinstance(each, Formula))
    if len(conditions) < len(read.conditions):
        raise Damaged("a condition is no formula")
    return Signature(dict(_options(read.parameters)), read.positional, inputs, conditions)


def _input(read: _Input) -> Input:
    given, fill = Input(_dtype(read.dtype), read.shape, read.optional), read.fill
    default = filled(given, fill.value, _name(fill.like)) if fill else _body(read.default)
    return replace(given, default=default)


def _forward(read: _Forward) -> Forward:
    if bool(read.body) == bool(read.training or read.evaluation):
        raise Damaged("a forward needs either one body, or bodies by mode")
    training, evaluation = _body(read.body or read.training), _body(read.body or read.evaluation)
    return Forward(tuple(map(_name, read.inputs)), training, evaluation)


def _body(read: _Body | None) -> Body | None:
    return Body(tuple(map(_step, read.steps)), _value(read.result)) if read else None


def _step(read: _Step) -> Step:
    if read.layer is not None and read.function is None and not read.options:
        return Step(_target(read.to), _path(read.layer), _values(read.args), (), read.variant)
    if read.function is None or read.layer is not None or read.variant:
        raise Damaged("a step must call either a layer or a function")
    return Step(_target(read.to), read.function, _values(read.args), _options(read.options))


def _target(content: Any) -> Target:
    return tuple(map(_target, content)) if isinstance(content, list) else _name(content)


def _layer(read: _Layer) -> Layer:
    return Layer(read.kind, _options(read.options), read.training)


def _tensor(read: _Tensor) -> TensorInfo:
    settings = ParameterSettings(**msgspec.structs.asdict(read.settings))
    return TensorInfo(read.role, _dtype(read.dtype), read.shape, read.checksum, settings)


def _alias(content: dict[str, Any]) -> Alias | None:
    return Alias(_path(content["alias"])) if content.keys() == {"alias"} else None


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
        case [("size", [name, int(dim)])] if dim >= 0:
            return Size(_name(name), dim)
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


def _options(content: dict[str, Any] | None) -> tuple[tuple[str, Value], ...]:
    return tuple((_name(key), _value(each)) for key, each in (content or {}).items())


def _name(content: Any) -> str:
    name = _typed(content, str)
    is_plain = name.isascii() and name.isidentifier() and not name.startswith("__")
    if not is_plain or keyword.iskeyword(name) or len(name) > _LONGEST_NAME:
        raise Damaged(f"{reprlib.repr(name)} is no plain name")
    return name


def _path(content: Any) -> str:
    path = _typed(content, str)
    if len(path) > _LONGEST_NAME or path.count(".") > DEEPEST_LAYER or "" in path.split("."):
        raise Damaged(f"{reprlib.repr(path)} is no name of a layer or a tensor")
    return path


def _dtype(name: str) -> str:
    if name not in DTYPES:
        raise Damaged(f"{reprlib.repr(name)} is no dtype")
    return name


def _typed(content: Any, kind: type[_Kind]) -> _Kind:
    try:
        return msgspec.convert(content, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Damaged(str(error)[:200]) from None
