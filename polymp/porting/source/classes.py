"""Writing one class for all the layers that differ only in numbers and in the layers they hold."""

from __future__ import annotations

import ast
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from polymp import nn
from polymp.porting.program import Alias, Layer, LayerClass, TensorInfo, joined
from polymp.porting.source import constructors, methods
from polymp.porting.source.layer_tree import Tree
from polymp.porting.source.merging import Merger, without_numbers
from polymp.porting.source.spelling import assignment, call, indented, unused_name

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
        for level in self._levels():
            alike = defaultdict(list)
            for instance in filter(None, map(self._instance, level)):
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
            key: constructors.tensor_statement(key, self._info(joined(name, key)))
            for key in tree.tensors[name]
        } | {key: assignment("self", key, made) for key, made in layers.items()}
        lines = (
            methods.layer_methods(tree, name, kind) if name else methods.model_methods(tree, kind)
        )
        statements: dict[str, ast.AST] = {key: ast.parse(text) for key, text in members.items()}
        return _Instance(name, kind, statements, ast.parse("\n".join(lines)))

    def _define(self, instances: Sequence[_Instance]) -> None:
        first = instances[0]
        merger = Merger([*self._taken, *self.definitions], first.members)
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
        header = f"def {call('__init__', 'self', *merger.values)}:"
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
