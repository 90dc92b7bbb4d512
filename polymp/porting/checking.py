"""Checking that a program's parts fit together, before anything is built from it."""

from __future__ import annotations

import contextlib
import math
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

from polymp.interfaces.types import FLOAT_DTYPES
from polymp.porting import stock
from polymp.porting.program import (
    ARITHMETIC,
    INCREMENT,
    REQUIRE,
    Alias,
    Body,
    ByMode,
    Formula,
    Forward,
    Group,
    Layer,
    Name,
    Program,
    Size,
    Step,
    Stored,
    TensorInfo,
    Value,
    joined,
    names_assigned,
    names_read,
    parts,
)

# Far above any real model's. Shared classes and layers let a small file describe much more.
_MOST_USES, _MOST_LAYERS, DEEPEST_LAYER = 2_000_000, 200_000, 64


class Damaged(Exception):
    """Says what is wrong with a program. Its reader adds the file's name."""


@contextlib.contextmanager
def located(place: str) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        raise Damaged(f"in {place}, {error}") from None


def check_program(program: Program) -> None:
    _check_tree(program)
    weight_sizes = _check_tensors(program)
    needs = []
    for index, kind in enumerate(program.classes):
        with located(f"class {index} ({kind.name})"):
            needs.append({need for forward in kind.forwards for need in _check_forward(forward)})
    uses = 0
    for name, layer in program.layers.items():
        with located(f"layer {reprlib.repr(name)}"):
            if isinstance(layer, Layer) and isinstance(layer.kind, str):
                _check_stock(layer.kind, dict(layer.options), weight_sizes.get(name))
            elif isinstance(layer, Layer) and isinstance(layer.kind, int):
                uses += len(needs[layer.kind])
                _require(uses <= _MOST_USES, "the model is too large")
                _check_needs(program, name, needs[layer.kind])
    with located("the signature"):
        _check_signature(program)


def first_name(program: Program, name: str) -> str:
    """Return the name under which a layer is listed, however many aliases `name` goes through."""
    found = ""
    for key in name.split(".") if name else ():
        found = joined(found, key)
        if isinstance(layer := program.layers.get(found), Alias):
            found = layer.of
    return found


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise Damaged(problem)


def _check_tree(program: Program) -> None:
    _require(next(iter(program.layers), None) == "", "the first layer is not the model")
    visits: dict[str, int] = {}  # a walk of the model visits a shared layer once for each name
    heights: dict[str, int] = {}
    ancestors: list[str] = []
    for name, layer in program.layers.items():
        with located(f"layer {reprlib.repr(name)}"):
            while ancestors and ancestors[-1] != name.rpartition(".")[0]:
                ancestors.pop()
            _require(ancestors or not name, "it does not follow a layer that can hold it")
            if isinstance(layer, Alias):
                _require(layer.of in visits, "the alias is of no earlier layer")
                _require(layer.of not in ancestors, "it holds itself")
                added, height = visits[layer.of], heights[layer.of]
            else:
                added = visits[name] = 1
                height = heights[name] = 0
            for distance, ancestor in enumerate(reversed(ancestors), 1):
                visits[ancestor] += added
                heights[ancestor] = max(heights[ancestor], height + distance)
            _require(heights[""] <= DEEPEST_LAYER, "the model nests too deeply")
            _require(visits[""] <= _MOST_LAYERS, "the model has too many layers")
            if isinstance(layer, Layer) and isinstance(layer.kind, int):
                _require(layer.kind < len(program.classes), "its class is missing")
                _require(not layer.options, "only a stock layer has options")
                ancestors.append(name)
            elif isinstance(layer, Layer):
                _require(name and layer.kind in stock.STOCK_OPTIONS, "its kind is unknown")


def _check_tensors(program: Program) -> dict[str, int]:
    """Return the size of the largest tensor of each layer that has any."""
    earlier: dict[str, TensorInfo] = {}
    sizes: dict[str, int] = {}
    for name, tensor in program.tensors.items():
        with located(f"tensor {reprlib.repr(name)}"):
            owner, _, key = name.rpartition(".")
            if not isinstance(layer := program.layers.get(owner), Layer):
                raise Damaged("no layer holds it")
            _require(name not in program.layers, "a layer has the same name")
            if isinstance(tensor, Alias):
                _require(tensor.of in earlier, "the alias is of no earlier tensor")
                tensor = earlier[tensor.of]
            else:
                earlier[name] = tensor
            _require(len(tensor.shape) <= 32, "it has too many dimensions")
            _require(tensor.role != "parameter" or tensor.dtype in FLOAT_DTYPES, "it cannot train")
            if isinstance(layer.kind, str):
                is_weight = tensor.role in ("parameter", "frozen")
                _require(is_weight == (key in ("weight", "bias")), f"it is a {tensor.role}")
            sizes[owner] = max(sizes.get(owner, 0), math.prod(tensor.shape))
    return sizes


def _check_stock(kind: str, options: dict[str, Any], weight_size: int | None) -> None:
    """Hold the options to the stored weight, since the layer allocates what they say."""
    _require(options.keys() == set(stock.STOCK_OPTIONS[kind]), f"the options are not {kind}'s")
    sizes: list[Any] = []
    for key, value in options.items():
        items = value.items if isinstance(value, Group) and value.kind == "list" else [value]
        is_plain = all(item is None or isinstance(item, (str, int, float)) for item in items)
        _require(is_plain and len(items) <= 32, f"{key} is no plain value")
        if key in stock.SIZE_OPTIONS:
            sizes += items
    groups = options.get("groups", 1)
    _require(all(type(n) is int and n > 0 for n in (*sizes, groups)), "a size is not positive")
    has_tensors = "num_features" in options and options["track_running_stats"]
    if has_tensors or options.get("affine", options.get("elementwise_affine", bool(sizes))):
        _require(math.prod(sizes) == groups * (weight_size or 0), "the sizes are not its weight's")


def _check_forward(forward: Forward) -> Iterator[Stored | tuple[str, int, int]]:
    """Yield what it needs of its layer: tensors, and (path, variant, argument count) of calls."""
    for body in {id(each): each for each in (forward.training, forward.evaluation)}.values():
        if body is not None:
            _check_names(forward.inputs, body)
            operands = [operand for step in body.steps for operand in step.operands]
            for part in parts(body.result, *operands):
                if isinstance(part, Stored):
                    yield part
                elif isinstance(part, Formula):
                    _check_numbers(part.left, part.right)
            for step in body.steps:
                if step.variant is None:
                    _check_function(step)
                else:
                    yield step.function, step.variant, len(step.args)


def _check_numbers(*operands: Value) -> None:
    """A text or a list would be repeated by "*", to any length."""
    for each in operands:
        if isinstance(each, ByMode):
            _check_numbers(each.training, each.evaluation)
        elif each is None or isinstance(each, (str, Group)):
            raise Damaged(f"{reprlib.repr(each)} is no number")


def _check_names(inputs: Iterable[str], body: Body) -> None:
    known: set[str] = set()

    def assign(names: Iterable[str]) -> None:
        for name in names:
            _require(name not in known, f"{name} is assigned twice")
            known.add(name)

    def read(*values: Value) -> None:
        for name in names_read(*values):
            _require(name in known, f"{name} is read before it is assigned")

    assign(inputs)
    for step in body.steps:
        read(*step.operands)
        assign(names_assigned(step.target))
    read(body.result)


def _check_function(step: Step) -> None:
    if step.function in (*ARITHMETIC, INCREMENT, REQUIRE):
        count = 2 if step.function in ARITHMETIC else 1
        _require(len(step.args) == count and not step.options, f"{step.function} takes {count}")
        return
    if (signature := stock.signature_of(step.function)) is None:
        raise Damaged(f"polymp.ops has no {reprlib.repr(step.function)}; a newer polymp may")
    try:
        signature.bind(*step.args, **dict(step.options))
    except TypeError as error:
        raise Damaged(f"the arguments do not fit {step.function}: {error}") from None


def _check_needs(program: Program, name: str, needs: set[Stored | tuple[str, int, int]]) -> None:
    for need in needs:
        if isinstance(need, Stored):
            owner, _, key = joined(name, need.path).rpartition(".")
            found = joined(first_name(program, owner), key) in program.tensors
            _require(found, f"the tensor {reprlib.repr(need.path)} is missing")
            continue
        path, variant, count = need
        layer = program.layers.get(first_name(program, joined(name, path)))
        if not isinstance(layer, Layer):
            raise Damaged(f"the layer {reprlib.repr(path)} is missing")
        counts = [1] if isinstance(layer.kind, str) else _input_counts(program, layer.kind)
        _require(counts[variant : variant + 1] == [count], f"{path!r} is called wrongly")


def _input_counts(program: Program, kind: int) -> list[int]:
    return [len(forward.inputs) for forward in program.classes[kind].forwards]


def _check_signature(program: Program) -> None:
    signature, root = program.signature, program.layers[""]
    assert isinstance(root, Layer)
    forwards, inputs = program.classes[int(root.kind)].forwards, signature.inputs
    _require([f.inputs for f in forwards] == [tuple(inputs)], "the model takes other inputs")
    _require(signature.positional <= len(signature.parameters), "positional is too large")
    given = [*parts(*signature.parameters.values())]
    _require(not any(isinstance(p, (Stored, Size, Formula, ByMode)) for p in given), "it computes")
    names = sorted(part.name for part in given if isinstance(part, Name))
    _require(names == sorted(inputs), "the parameters are not the inputs")
    for name, each in inputs.items():
        others = tuple(key for key in each.needs if key in inputs and not inputs[key].default)
        uses = list(_check_forward(Forward(others, each.default, None)))
        _require(not each.default or (each.optional and not uses), f"{name} cannot be filled in")
    for part in parts(*signature.conditions):
        _require(isinstance(part, (Size, Formula, int, float)), "a condition is not about sizes")
        if isinstance(part, Size):
            is_known = part.name in inputs and part.dim < len(inputs[part.name].shape)
            _require(is_known, "a condition is about a size that no input has")
