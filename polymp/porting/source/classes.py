"""Writing one class for all the layers that differ only in numbers and in the layers they hold."""

from __future__ import annotations

import ast
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from polymp import nn
from polymp.porting.program import Alias, Layer, LayerClass, TensorInfo, joined
from polymp.porting.source import constructors, methods
from polymp.porting.source.forms import FORM, joined_forwards
from polymp.porting.source.layer_tree import Tree
from polymp.porting.source.merging import Merger, without_numbers
from polymp.porting.source.spelling import assignment, call, indented, unused_name
from polymp.porting.stock import SIZE_OPTIONS

_BASES = {"list": "nn.ModuleList", "dict": "nn.ModuleDict", None: "nn.Module"}
_PLACEHOLDER = "nn.Identity()"  # keeps a shared layer's place until the model's constructor ties it


@dataclass(frozen=True)
class _Instance:
    """The code that one layer would need if it had a class of its own."""

    name: str
    kind: LayerClass
    members: dict[str, ast.AST]
    """The statement that makes each of its tensors and layers."""
    methods: ast.Module

    @property
    def outline(self) -> tuple[object, ...]:
        """What the layers of one class have in common, given that their tensors are alike."""
        return self.kind.name, self.kind.container, *self.members, without_numbers(self.methods)


class Classes:
    """`definitions` has the lines of each class, those of inner layers first."""

    def __init__(self, tree: Tree) -> None:
        self._tree, self._program = tree, tree.program
        self.definitions: dict[str, list[str]] = {}
        self._made: dict[str, str] = {}
        """The expression that makes each layer."""
        self._taken = {"_", *dir(nn.Module()), *(kind.name for kind in self._program.classes)}
        self._size_keywords = set(SIZE_OPTIONS - {"kernel_size"})
        for level in self._levels():
            namesakes, alike = defaultdict(list), defaultdict(list)
            for instance in filter(None, map(self._instance, level)):
                tensors = *tree.tensors[instance.name], self._tensor_kinds(instance.name)
                namesakes[instance.kind.name, instance.kind.container, tensors].append(instance)
            for instance in itertools.chain(*map(self._in_one_form, namesakes.values())):
                alike[instance.outline, self._tensor_kinds(instance.name)].append(instance)
            for instances in alike.values():
                self._define(instances)

    def _levels(self) -> Iterator[list[str]]:
        """Yield the layers by their height, so that a layer's members are made before it."""
        heights = dict.fromkeys(self._program.layers, 0)
        for name in filter(None, reversed(heights)):
            parent = name.rpartition(".")[0]
            heights[parent] = max(heights[parent], heights[name] + 1)
        for _, level in itertools.groupby(sorted(heights, key=heights.__getitem__), heights.get):
            yield list(level)

    def _instance(self, name: str) -> _Instance | None:
        """Describe a layer that needs a class. For any other, note how it is made."""
        tree, layer = self._tree, self._program.layers[name]
        if isinstance(layer, Alias) or isinstance(layer.kind, str):
            is_stock = isinstance(layer, Layer)
            self._made[name] = constructors.stock_layer(layer) if is_stock else _PLACEHOLDER  # type: ignore[arg-type]
            return None
        kind = self._program.classes[layer.kind]
        layers = {key: self._made[joined(name, key)] for key in tree.children[name]}
        if builtin := constructors.builtin_layer(tree, name, kind, [*layers.values()]):
            self._made[name] = builtin
            return None
        members = {
            key: constructors.tensor_statement(key, self._info(joined(name, key)), kind)
            for key in tree.tensors[name]
        } | {key: assignment("self", key, made) for key, made in layers.items()}
        lines = (
            methods.layer_methods(tree, name, kind) if name else methods.model_methods(tree, kind)
        )
        statements: dict[str, ast.AST] = {key: ast.parse(text) for key, text in members.items()}
        return _Instance(name, kind, statements, ast.parse("\n".join(lines)))

    def _in_one_form(self, instances: list[_Instance]) -> list[_Instance]:
        """Give layers of one original class the same outline, if their code is alike enough."""
        functions: list[Any] = [each for instance in instances for each in instance.methods.body]
        keys = dict.fromkeys(key for instance in instances for key in instance.members)
        aliases = (each.of for each in self._program.layers.values() if isinstance(each, Alias))
        # A caller of a shared layer may be written already, with its arguments by position.
        is_shared = any(f"{x.name}.".startswith(f"{of}.") for of in aliases for x in instances)
        is_plain = all(
            len(each.kind.forwards) == 1 and not each.kind.container for each in instances
        )
        if not is_plain or is_shared or FORM in keys or len({x.outline for x in instances}) == 1:
            return instances
        if (found := joined_forwards(functions)) is None:
            return instances
        result = []
        for instance, old, new, form in zip(instances, functions, *found, strict=True):
            own, every = ([each.arg for each in function.args.args[1:]] for function in (old, new))
            self._tree.keywords[instance.name] = tuple(
                "" if own[: at + 1] == every[: at + 1] else f"{name}="
                for at, name in enumerate(own)
            )
            members: dict[str, ast.AST] = {
                key: ast.parse(assignment("self", key, "None")) for key in keys
            }
            members |= instance.members | {FORM: ast.parse(f"self.{FORM} = {form}")}
            result.append(replace(instance, members=members, methods=ast.Module([new], [])))
        return result

    def _define(self, instances: Sequence[_Instance]) -> None:
        first = instances[0]
        merger = Merger(
            [*self._taken, *self.definitions], first.members.keys() - {FORM}, self._size_keywords
        )
        members = [
            merger.merged([each.members[key] for each in instances], key) for key in first.members
        ]
        functions = merger.merged([each.methods for each in instances], as_attribute=True).body
        tidier = constructors.Tidier([*self._taken, *self.definitions, *merger.values])
        setup = [
            *(f"self.{name} = {name}" for name in merger.attributes),
            *(ast.unparse(tidier.visit(each)) for each in members),
            *(() if first.name else self._ties()),
        ]
        # The model's own constructor has the sizes that it was ported with as its defaults.
        given = (k if first.name else f"{k}={ast.unparse(v[0])}" for k, v in merger.values.items())
        header = f"def {call('__init__', 'self', *given)}:"
        self._size_keywords |= merger.sizes
        blocks = [[header, *indented(["super().__init__()", *setup])]] if setup else []
        blocks += [ast.unparse(function).splitlines() for function in functions]
        body = [line for block in blocks for line in ("", *block)][1:] or ["pass"]
        name = self._class_name(first.kind.name)
        self.definitions[name] = [f"class {name}({_BASES[first.kind.container]}):", *indented(body)]
        for at, instance in enumerate(instances):
            arguments = (
                f"{key}={ast.unparse(values[at])}" for key, values in merger.values.items()
            )
            self._made[instance.name] = call(name, *arguments)

    def _class_name(self, original: str) -> str:
        """A second class of a name gets a prefix, since an ending such as "Norm" has a meaning."""
        prefixed = (f"Variant{number}{original}" for number in itertools.count(2))
        wishes = itertools.islice(itertools.chain([original], prefixed), len(self.definitions) + 2)
        return unused_name(wishes, [*self.definitions, "_"])

    def _ties(self) -> Iterator[str]:
        for name, listed in (*self._program.layers.items(), *self._program.tensors.items()):
            if isinstance(listed, Alias):
                yield self._tree.replacement(name, self._tree.reference("", listed.of))

    def _info(self, name: str) -> TensorInfo:
        listed = self._program.tensors[name]
        return self._info(listed.of) if isinstance(listed, Alias) else listed

    def _tensor_kinds(self, layer: str) -> tuple[object, ...]:
        infos = (self._info(joined(layer, key)) for key in self._tree.tensors[layer])
        return tuple((info.role, info.dtype) for info in infos)
