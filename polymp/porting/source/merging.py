"""Merging several pieces of code into one, with variables where they differ."""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection, Sequence
from typing import Any

from polymp.porting.source.spelling import unused_name

_NAMES_OF_NUMBERS = {ast.Mult: "factor", ast.Div: "divisor", ast.Add: "offset", ast.Sub: "offset"}


class Merger:
    """Collects the variables. `values` has for each of them its value in each piece.

    No variable gets a name in `taken`, and only one that holds layers gets a name in `members`.
    With `size_keywords`, those arguments and a tensor's sizes are variables even where all agree.
    """

    def __init__(
        self,
        taken: Collection[str],
        members: Collection[str] = (),
        size_keywords: Collection[str] = (),
    ) -> None:
        self.values: dict[str, Sequence[ast.expr]] = {}
        self.attributes: list[str] = []
        """The variables that were merged as attributes of `self`."""
        self.sizes: set[str] = set()
        """The variables that are sizes of tensors."""
        self._taken, self._members, self._size_keywords = taken, members, size_keywords

    def merged(self, pieces: Sequence[Any], member: str = "", as_attribute: bool = False) -> Any:
        """Merge syntax trees. A variable's name may start with `member`, to tell it from others."""

        def merge(nodes: Sequence[Any], wish: str) -> Any:
            first = nodes[0]
            if isinstance(first, list):
                return [merge(column, wish) for column in zip(*nodes, strict=True)]
            if not isinstance(first, ast.AST):
                return first
            if self._is_size(nodes, wish, as_attribute):
                variable = self._variable(nodes, [wish, f"{member}_{wish}"], as_attribute)
                self.sizes.add(ast.unparse(variable).removeprefix("self."))
                return variable
            if len({*map(_outline, nodes)}) > 1:
                return self._variable(nodes, [wish, f"{member}_{wish}"], as_attribute)
            result = copy.copy(first)
            for field in first._fields:
                column = [getattr(node, field, None) for node in nodes]
                setattr(result, field, merge(column, _wish_inside(first) or wish))
            return result

        return merge(pieces, member)

    def _is_size(self, nodes: Sequence[Any], wish: str, in_method: bool) -> bool:
        if not all(
            isinstance(x, ast.Constant) and type(x.value) is int and x.value > 1 for x in nodes
        ):
            return False
        if in_method:  # where it is one of the sizes that the constructor has
            known = ([*map(ast.dump, self.values[name])] for name in self.sizes)
            return wish == "size" and [*map(ast.dump, nodes)] in known
        return bool(self._size_keywords) and wish in (*self._size_keywords, "size")

    def _variable(self, values: Sequence[ast.expr], wishes: list[str], as_attribute: bool) -> Any:
        dumps = [*map(ast.dump, values)]
        same = (name for name, known in self.values.items() if [*map(ast.dump, known)] == dumps)
        # One variable for two layers would make them one layer.
        holds_layers = any(map(makes_layers, values))
        if holds_layers or (name := next(same, None)) is None:
            taken = [*self._taken, *self.values, *(() if holds_layers else self._members)]
            name = unused_name(wishes, taken)
            self.values[name] = values
        if as_attribute and name not in self.attributes:
            self.attributes.append(name)
        return expression(f"self.{name}" if as_attribute else name)


def expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def makes_layers(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Call) for each in ast.walk(node))


def without_numbers(node: ast.AST) -> str:
    """Describe code in a way that is equal for code that differs only in numbers."""
    return " ".join(
        "0"
        if isinstance(each, ast.Constant) and type(each.value) in (int, float)
        else _outline(each)
        for each in ast.walk(node)
    )


def _outline(node: ast.AST) -> str:
    """Describe a node less its children. Calls are alike only if they call the same."""
    fields = [
        len(value) if isinstance(value, list) else "." if isinstance(value, ast.AST) else value
        for _, value in ast.iter_fields(node)
    ]
    if isinstance(node, ast.Call) and not any(
        isinstance(n, ast.Subscript) for n in ast.walk(node.func)
    ):
        fields.append(ast.dump(node.func))
    if isinstance(node, ast.Dict):
        fields += [ast.dump(key) for key in node.keys if key]
    return f"{type(node).__name__}{fields!r}"


def _wish_inside(node: ast.AST) -> str | None:
    """Suggest a name for a value that differs somewhere inside `node`."""
    if isinstance(node, ast.keyword):
        return node.arg
    if isinstance(node, ast.Subscript):
        return "index"
    if isinstance(node, ast.BinOp):
        return _NAMES_OF_NUMBERS.get(type(node.op))
    if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("ops."):
        function = ast.unparse(node.func).removeprefix("ops.")
        return (
            "size"
            if function in ("reshape", "zeros", "ones", "expand", "split")
            else f"{function}_value"
        )
    return None
