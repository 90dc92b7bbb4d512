"""Spelling the making of stock layers, containers and tensors."""

from __future__ import annotations

import ast
import inspect
import itertools
from collections.abc import Collection

from polymp import nn
from polymp.porting.program import (
    Body,
    Group,
    Layer,
    LayerClass,
    Name,
    Step,
    Stored,
    TensorInfo,
    Value,
)
from polymp.porting.source.layer_tree import Tree
from polymp.porting.source.merging import Merger, expression, makes_layers
from polymp.porting.source.spelling import assignment, call, literal
from polymp.porting.stock import STOCK_OPTIONS

_FUNCTION_LAYERS = {
    "ReLU": "relu",
    "SiLU": "silu",
    "GELU": "gelu",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
}


def stock_layer(layer: Layer) -> str:
    """Every option is named, so that the calls can be merged. `Tidier` then drops the defaults."""

    def option(key: str, value: Value) -> str:
        if not isinstance(value, Group):
            return literal(value)
        items = [*map(literal, value.items)]
        is_uniform = len(items) == 1 or (key != "normalized_shape" and len({*items}) == 1)
        return items[0] if is_uniform else f"[{', '.join(items)}]"

    options = dict(layer.options)
    named = (f"{key}={option(key, options[key])}" for key in STOCK_OPTIONS[str(layer.kind)])
    return call(f"nn.{layer.kind}", *named)


def builtin_layer(tree: Tree, name: str, kind: LayerClass, members: list[str]) -> str | None:
    """Make the layer from `members` with the class of its name in `polymp.nn`, if that is equal."""
    keys = tree.children[name]
    if not name or tree.tensors[name]:
        return None
    if kind.name == "ModuleDict" and kind.container == "dict" and not kind.forwards:
        pairs = (f"{literal(key)}: {member}" for key, member in zip(keys, members, strict=True))
        return f"nn.ModuleDict({{{', '.join(pairs)}}})"
    if tree.length(name) is not None:
        if kind.name == "ModuleList" and not kind.forwards:
            return f"nn.ModuleList([{', '.join(members)}])"
        is_chain = kind.name == "Sequential" and _only_chains(kind, [(key, 0) for key in keys])
        return f"nn.Sequential(*[{', '.join(members)}])" if is_chain else None
    function = _FUNCTION_LAYERS.get(kind.name)
    if not keys and (function or kind.name == "Identity"):
        return (
            f"nn.{kind.name}()"
            if _only_chains(kind, [(function, None)] if function else [])
            else None
        )
    return None


def tensor_statement(key: str, info: TensorInfo, kind: LayerClass) -> str:
    dtype = [] if info.dtype == "float32" else [literal(info.dtype)]
    maker = "ops.ones" if any(_is_factor(key, step) for step in kind.steps) else "ops.zeros"
    values = call(maker, str(list(info.shape)), *dtype)
    if info.role in ("parameter", "frozen"):
        frozen = ["requires_grad=False"] if info.role == "frozen" else []
        return assignment("self", key, call("nn.Parameter", values, *frozen))
    transient = ["persistent=False"] if info.role == "constant" else []
    return call("self.register_buffer", literal(key), values, *transient)


class Tidier(ast.NodeTransformer):
    """Drops the stock layers' default options, and turns repeated layers into comprehensions."""

    def __init__(self, taken: Collection[str]) -> None:
        self._taken = taken

    def visit_List(self, node: ast.List) -> ast.expr:
        self.generic_visit(node)
        match _compressed(node.elts, self._taken) if makes_layers(node) else node.elts:
            case [ast.Starred(ast.GeneratorExp(item, loops))]:
                return ast.ListComp(item, loops)
            case items:
                return ast.List(items, ast.Load())

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Attribute(ast.Name("nn"), kind)) if kind in STOCK_OPTIONS:
                _shorten(node, inspect.signature(getattr(nn, kind).__init__))
            case ast.Call(args=[ast.Starred(ast.List(items))]):
                node.args = items
        return node


def _is_factor(key: str, step: Step) -> bool:
    """Such a tensor starts at 1, as a norm's weight and variance do."""
    options = [value for name, value in step.options if name == "weight"]
    factors = {"*": step.args, "mul": step.args, "batch_norm": (*step.args[2:], *options)}
    return Stored(key) in factors.get(step.function, options if "norm" in step.function else ())


def _only_chains(kind: LayerClass, calls: list[tuple[str, int | None]]) -> bool:
    """Whether all that the class does is to pass its input through these layers or functions."""

    def is_chain(inputs: tuple[str, ...], body: Body) -> bool:
        names = [*inputs, *(str(step.target) for step in body.steps)]
        expected = (
            Step(target, function, (Name(source),), (), variant)
            for (function, variant), source, target in zip(calls, names, names[1:], strict=False)
        )
        is_complete = len(inputs) == 1 and len(body.steps) == len(calls)
        return is_complete and body == Body(tuple(expected), Name(names[-1]))

    return len(kind.forwards) <= 1 and all(
        is_chain(forward.inputs, body)
        for forward in kind.forwards
        for body in (forward.training, forward.evaluation)
        if body
    )


def _shorten(made: ast.Call, signature: inspect.Signature) -> None:
    given, made.keywords = {each.arg: each for each in made.keywords}, []
    for key, parameter in signature.parameters.items():
        if key in given and parameter.default is parameter.empty:
            made.args.append(given[key].value)
        elif key in given and ast.unparse(given[key].value) != repr(parameter.default):
            made.keywords.append(given[key])


def _compressed(items: list[ast.expr], taken: Collection[str]) -> list[ast.expr]:
    """Replace layers that are equal, or that differ in one number, by a starred generator."""
    merger = Merger(taken)
    common = merger.merged(items) if len(items) > 2 else None
    if common and len(merger.values) == 1:
        ((name, values),) = merger.values.items()
        if not any(map(makes_layers, values)):
            return [_generator(common, name, f"[{', '.join(map(ast.unparse, values))}]")]
    runs = [list(run) for _, run in itertools.groupby(items, ast.dump)]
    return [_generator(run[0], "_", f"range({len(run)})") if run[1:] else run[0] for run in runs]


def _generator(item: ast.expr, variable: str, values: str) -> ast.expr:
    return ast.Starred(expression(f"({ast.unparse(item)} for {variable} in {values})"), ast.Load())
