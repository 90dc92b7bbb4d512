"""Writing a class's `forward`, and for the model's own class the checks of its arguments."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from polymp.errors import SetupError
from polymp.porting.program import Forward, Group, LayerClass, Name, Signature, Value, names_read
from polymp.porting.source.bodies import BodyWriter
from polymp.porting.source.expressions import Expressions
from polymp.porting.source.layer_tree import Tree
from polymp.porting.source.spelling import (
    call,
    indented,
    literal,
    refusal,
    requirement,
    unused_name,
)


def layer_methods(tree: Tree, layer: str, kind: LayerClass) -> list[str]:
    """A layer that is called in several ways has a method for each, which `variant` selects."""
    lines: list[str] = []
    methods = ["forward"]
    if len(kind.forwards) > 1:
        taken, count = [*tree.children[layer], *tree.tensors[layer]], len(kind.forwards)
        methods = [unused_name([f"_variant_{n}_forward"], taken) for n in range(count)]
        choices = ", ".join(f"self.{method}" for method in methods)
        lines = ["def forward(self, *args, variant=0):", f"    return [{choices}][variant](*args)"]
    for method, forward in zip(methods, kind.forwards, strict=False):
        inputs: dict[str, str] = {}
        for name in forward.inputs:
            inputs[name] = unused_name([name], inputs.values())
        body = _in_both_modes(tree, layer, forward, inputs)
        lines += [f"def {call(method, 'self', *inputs.values())}:", *indented(body)]
    return lines


def model_methods(tree: Tree, kind: LayerClass) -> list[str]:
    signature, spell = tree.program.signature, Expressions(tree, "")
    lines = []
    for key, pattern in signature.parameters.items():
        if unused_name([key], ()) != key:
            raise SetupError(
                f"The model has an argument {key!r}, a name that its source cannot use. Rename it "
                "in the original, or use the ported folder without source."
            )
        lines += _unpacked(spell, signature, key, pattern)
    optional = [
        name for name, each in signature.inputs.items() if each.optional and not each.default
    ]
    helpers = []
    for name, each in signature.inputs.items():
        if each.default:
            own, needs = spell.variables[name], {key: spell.variables[key] for key in each.needs}
            body = BodyWriter(tree, "", each.default, needs).lines()
            value = body[0].removeprefix("return ")
            if body[1:]:
                method = unused_name([f"_default_{own}"], [*tree.children[""], *tree.tensors[""]])
                helpers += [f"def {call(method, 'self', *needs.values())}:", *indented(body)]
                value = call(f"self.{method}", *needs.values())
            lines += [f"if {own} is None:", f"    {own} = {value}"]
    lines += _size_checks(spell, signature, optional)
    lines += _in_both_modes(tree, "", kind.forwards[0], spell.variables, optional)
    header = f"def {call('forward', 'self', *_parameters(spell, signature))}:"
    return [header, *indented(lines), *helpers]


def _in_both_modes(
    tree: Tree,
    layer: str,
    forward: Forward,
    inputs: Mapping[str, str],
    optional: Collection[str] = (),
) -> list[str]:
    training, evaluation = (
        BodyWriter(tree, layer, body, inputs, optional).lines()
        if body
        else [refusal(f"The port has no such call in {mode} mode.")]
        for mode, body in (("training", forward.training), ("evaluation", forward.evaluation))
    )
    if training == evaluation:
        return training
    if len(training) < len(evaluation):
        return ["if self.training:", *indented(training), *evaluation]
    return ["if not self.training:", *indented(evaluation), *training]


def _parameters(spell: Expressions, signature: Signature) -> Iterator[str]:
    has_defaults = False
    for at, (key, pattern) in enumerate(signature.parameters.items()):
        if at == signature.positional:
            has_defaults = False
            yield "*"
        is_input = isinstance(pattern, (Name, Group))
        if is_input and any(not signature.inputs[n].optional for n in names_read(pattern)):
            yield f"{key}=None" if has_defaults else key
        else:
            has_defaults = at < signature.positional
            yield f"{key}={'None' if is_input else literal(pattern)}"


def _unpacked(spell: Expressions, signature: Signature, given: str, pattern: Value) -> list[str]:
    """Give each input in an argument a variable, and refuse what differs from a fixed value."""
    if isinstance(pattern, Group):
        keys = map(literal, pattern.keys if pattern.kind == "dict" else range(len(pattern.items)))
        each = zip(keys, pattern.items, strict=True)
        lines = [
            line for k, item in each for line in _unpacked(spell, signature, f"{given}[{k}]", item)
        ]
        may_lack = given in signature.parameters and all(
            signature.inputs[name].optional for name in names_read(pattern)
        )
        if not (may_lack and lines):
            return lines
        absent = [f"{spell.variables[name]} = None" for name in names_read(pattern)]
        return [*absent, f"if {given} is not None:", *indented(lines)]
    if not isinstance(pattern, Name):
        differs = f"{given} {'is not' if pattern is None else '!='} {literal(pattern)}"
        if isinstance(pattern, bool):
            differs = f"not {given}" if pattern else given
        return [f"if {differs}:", f"    {refusal(f'The port fixed {given} at {pattern!r}.')}"]
    if given in signature.parameters:
        spell.variables[pattern.name] = given
        return []
    taken = [*signature.parameters, *spell.variables.values()]
    spell.variables[pattern.name] = unused_name([pattern.name], taken)
    return [f"{spell.variables[pattern.name]} = {given}"]


def _size_checks(spell: Expressions, signature: Signature, optional: Collection[str]) -> list[str]:
    conditions = [
        ([name], f"{spell.variables[name]}.shape[{dim}] == {size}")
        for name, each in signature.inputs.items()
        for dim, size in enumerate(each.shape)
        if size is not None
    ]
    conditions += [(names_read(each), spell.value(each)) for each in signature.conditions]
    lines = []
    for names, condition in conditions:
        check = [requirement(condition)]
        given = [f"{spell.variables[name]} is not None" for name in optional if name in names]
        lines += [f"if {' and '.join(given)}:", *indented(check)] if given else check
    return lines
