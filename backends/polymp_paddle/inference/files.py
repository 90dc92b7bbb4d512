"""Reading a saved model's two files. They are data: Paddle is not needed, and nothing runs."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
import numpy as np

from polymp.errors import SetupError
from polymp.interfaces.types import Array
from polymp.support import storage
from polymp_paddle.pir.operators import Operator, Result, as_written

GRAPH_BYTES = 64 * 2**20
_MOST_ELEMENTS = 2**31
_DTYPES = {
    "0.t_f32": "float32", "0.t_f64": "float64", "0.t_f16": "float16", "0.t_bf16": "bfloat16",
    "0.t_i64": "int64", "0.t_i32": "int32", "0.t_i16": "int16", "0.t_i8": "int8",
    "0.t_ui8": "uint8", "0.t_bool": "bool",
}  # fmt: skip
_CODES = {
    "bool": 0,
    "int16": 1,
    "int32": 2,
    "int64": 3,
    "float32": 5,
    "float64": 6,
    "uint8": 20,
    "int8": 21,
}
_DIALECTS = {"0": "builtin.", "1": ""}
_Shape = Annotated[list[Annotated[int, msgspec.Meta(ge=-1)]], msgspec.Meta(max_length=9)]


class _Tagged(msgspec.Struct, rename={"tag": "#", "data": "D", "special": "VD"}):
    tag: str
    data: Any = None
    special: str | None = None


class _Value(msgspec.Struct, rename={"id": "%", "type": "TT"}):
    id: int
    type: _Tagged | None = None


class _Attribute(msgspec.Struct, rename={"name": "N", "value": "AT"}):
    name: str
    value: _Tagged


class _Operator(
    msgspec.Struct,
    rename={"tag": "#", "attributes": "A", "inputs": "I", "results": "O", "flags": "OA"},
):
    tag: str
    results: list[_Value] | _Value
    attributes: list[Any] = []
    inputs: list[_Value] = []
    flags: list[Any] = []


class _Block(msgspec.Struct):
    ops: list[_Operator]


class _Region(msgspec.Struct):
    blocks: tuple[_Block]


class _Program(msgspec.Struct):
    regions: tuple[_Region]


class _File(msgspec.Struct):
    base_code: dict[str, Any]
    program: _Program


@dataclass(frozen=True)
class SavedGraph:
    operators: list[Operator]
    weights: dict[int, tuple[str, Result]]
    """The name and type of each stored tensor, by its id."""
    absent: list[int]
    """The ids of scratch tensors, which are not stored."""


def damaged(path: Path, problem: object) -> SetupError:
    return SetupError(
        f"{path} is damaged: {str(problem)[:300].rstrip('.')}. Copy or export it again."
    )


def read_graph(path: Path) -> SavedGraph:
    content, graph = storage.read_json(path, GRAPH_BYTES), SavedGraph([], {}, [])
    if not isinstance(code := content.get("base_code"), dict) or code.get("magic") != "pir":
        raise SetupError(f"{path} is not the graph of a model that paddle.jit.save wrote.")
    try:
        known = {0}  # which stands for an input that is left out
        for each in msgspec.convert(content, _File).program.regions[0].blocks[0].ops:
            results = [
                *map(_result, each.results if isinstance(each.results, list) else [each.results])
            ]
            if not known.issuperset(x.id for x in each.inputs):
                raise ValueError(f"{each.tag} reads a value that nothing has made")
            if not known.isdisjoint(x.id for x in results if x.id):
                raise ValueError(f"{each.tag} makes a value a second time")
            known.update(x.id for x in results)
            _add(graph, each, results)
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise damaged(path, error) from None
    return graph


def _add(graph: SavedGraph, read: _Operator, results: list[Result]) -> None:
    if read.tag == "p":  # a parameter, whose first flag says whether it is stored
        (result,), name = results, msgspec.convert(read.attributes[3], str)
        if read.flags[:1] == [0]:
            graph.absent.append(result.id)
        else:
            graph.weights[result.id] = name, result
        return
    dialect, _, name = read.tag.partition(".")
    attributes = {
        x.name: _attribute(x.value) for x in msgspec.convert(read.attributes, list[_Attribute])
    }
    name = _DIALECTS.get(dialect, f"{dialect}.") + name or "?"
    graph.operators.append(Operator(name, attributes, [x.id or None for x in read.inputs], results))


def _result(value: _Value) -> Result:
    if value.type is None or value.type.tag != "0.t_dtensor":
        return Result(value.id)
    kind, shape = msgspec.convert(value.type.data[:2], tuple[_Tagged, _Shape])
    if abs(math.prod(shape)) > _MOST_ELEMENTS:
        raise ValueError(f"a tensor has the shape {shape}")
    return Result(value.id, _DTYPES.get(kind.tag, kind.tag), tuple(shape))


def _attribute(value: _Tagged) -> Any:
    if value.special is not None:
        return float(value.special)
    if value.tag == "0.a_array":
        return [*map(_attribute, msgspec.convert(value.data, list[_Tagged]))]
    return as_written(value.data[1] if value.tag == "1.a_scalar" else value.data)


def read_weights(path: Path, wanted: Mapping[str, Result]) -> dict[str, Array]:
    """The file has no names: its tensors are in the order of their sorted names."""
    if not wanted:
        return {}
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            arrays = {name: _tensor(file, size, name, wanted[name]) for name in sorted(wanted)}
            if file.read(1):
                raise ValueError("it has more tensors than the graph")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {storage.reason_of(error)}.") from error
    except (ValueError, struct.error) as error:
        raise damaged(
            path, "it ends too early" if isinstance(error, struct.error) else error
        ) from None
    return arrays


def _tensor(file: BinaryIO, size: int, name: str, expected: Result) -> Array:
    if expected.dtype not in _CODES:
        raise SetupError(f"{name} is {expected.dtype}. Export the model in float32, and port that.")
    *versions, length = struct.unpack("<IQIi", file.read(20))
    # The description is a protobuf message, which has each number after the key of its field.
    numbers = list(_varints(file.read(min(max(length, 0), 128))))[1::2]
    if any(versions) or numbers != [_CODES[expected.dtype], *expected.shape]:
        raise ValueError(f"it has no {expected.dtype} {name} of shape {expected.shape}")
    count, dtype = math.prod(expected.shape), np.dtype(expected.dtype)
    if file.tell() + count * dtype.itemsize > size:
        raise ValueError("it ends too early")
    return np.fromfile(file, dtype, count).reshape(expected.shape)


def _varints(data: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in data:
        number, shift = number | (byte & 127) << shift, shift + 7
        if byte < 128:
            yield number
            number = shift = 0
