"""Merging the pieces of the two modes into the classes and layers of a program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from polymp.interfaces.types import Module
from polymp.native import walking
from polymp.porting.capture.example import unused_name
from polymp.porting.capture.splitting import Piece
from polymp.porting.capture.tensors import children
from polymp.porting.program import (
    Alias,
    Body,
    ByMode,
    Forward,
    Group,
    Layer,
    LayerClass,
    Step,
    Value,
    joined,
)
from polymp.porting.stock import signature_of
from polymp.registry import backend
from polymp.weights import rules


class Assembly:
    """The `classes` and `layers` of a program. Layers that compute the same share a class."""

    def __init__(
        self,
        training: Piece | None,
        evaluation: Piece,
        stock: Mapping[Module, Layer],
        container: Callable[[Module], Any],
    ) -> None:
        self._stock, self._container, self._can_train = stock, container, training is not None
        self._forwards: dict[Module, list[Forward]] = {}
        self._variants: dict[Piece, int] = {}
        self._first_names: dict[Module, str] = {}
        self._kinds: dict[str, int] = {}
        self.classes: list[LayerClass] = []
        self.layers: dict[str, Layer | Alias] = {}
        self._add_forward(training, evaluation)
        self._add_layer("", evaluation.call.layer)

    def _add_forward(self, training: Piece | None, evaluation: Piece | None) -> None:
        """Add one call of a layer, as it is in each mode in which it happens."""
        first, second = _callees(training), _callees(evaluation)
        for key in first | second:
            pair = first.get(key), second.get(key)
            if pair[0] and pair[1] and _interface(pair[0]) != _interface(pair[1]):
                self._add_forward(pair[0], None)
                self._add_forward(None, pair[1])
            else:
                self._add_forward(*pair)
        pieces = [piece for piece in (training, evaluation) if piece]
        bodies = [self._body(piece) if piece else None for piece in (training, evaluation)]
        if bodies[0] and bodies[1] and (merged := _merged(bodies[0], bodies[1])):
            bodies = [merged, merged]
        plain = [without_defaults(body) if body else None for body in bodies]
        forward = Forward(tuple(pieces[0].inputs), *plain)
        known = self._forwards.setdefault(pieces[0].call.layer, [])
        if forward not in known:
            known.append(forward)
        self._variants |= dict.fromkeys(pieces, known.index(forward))

    def _body(self, piece: Piece) -> Body:
        steps = list(piece.steps)
        for index, callee in piece.callees.items():
            steps[index] = replace(steps[index], variant=self._variants[callee])
        return Body(tuple(steps), piece.result)

    def _add_layer(self, name: str, layer: Module) -> None:
        if (first := self._first_names.setdefault(layer, name)) != name:
            self.layers[name] = Alias(first)
            return
        form = self._stock.get(layer) or Layer(self._kind(layer))
        self.layers[name] = replace(form, training=layer.training and self._can_train)
        for key, child in children(layer).items():
            self._add_layer(joined(name, key), child)

    def _kind(self, layer: Module) -> int:
        name, forwards = unused_name(type(layer).__name__, ()), self._forwards.get(layer, ())
        kind = LayerClass(name, tuple(forwards), self._container(layer), _layout(layer))
        # As text, because 1, 1.0 and True are equal but give different dtypes.
        if (index := self._kinds.setdefault(repr(kind), len(self.classes))) == len(self.classes):
            self.classes.append(kind)
        return index


def _layout(layer: Module) -> str | None:
    """The stock kind by whose rule the layer's tensors go back to the original's framework."""
    if (kind := rules.kind_of(layer)) is not None:
        return kind if kind in rules.STOCK_KINDS else None
    # Tensors for which no rule exists were taken as they are, and so must go back as they are.
    is_foreign = not rules.agree(backend().name, rules.NEUTRAL)
    return "plain" if is_foreign and walking.owns_parameters(layer) else None


def _callees(piece: Piece | None) -> dict[tuple[str, int], Piece]:
    """Key each call by the layer's path, and by how often that layer has been called before."""
    counts: Counter[str] = Counter()
    found = {}
    for callee in piece.callees.values() if piece else ():
        counts[callee.call.path] += 1
        found[callee.call.path, counts[callee.call.path]] = callee
    return found


def _interface(piece: Piece) -> tuple[tuple[str, ...], int]:
    return tuple(piece.inputs), len(piece.outputs)


def _merged(training: Body, evaluation: Body) -> Body | None:
    """Return one body for both modes, if they differ only in numbers such as a dropout rate."""
    if len(training.steps) != len(evaluation.steps) or training.result != evaluation.result:
        return None
    steps = []
    for first, second in zip(training.steps, evaluation.steps, strict=True):
        if _with_operands(first, ()) != _with_operands(second, ()):
            return None
        pairs = list(zip(first.operands, second.operands, strict=True))
        if any(a != b and not (_is_number(a) and _is_number(b)) for a, b in pairs):
            return None
        steps.append(_with_operands(first, tuple(a if a == b else ByMode(a, b) for a, b in pairs)))
    return Body(tuple(steps), training.result)


def _is_number(value: Value) -> bool:
    return isinstance(value, (int, float))


def _with_operands(step: Step, operands: tuple[Value, ...]) -> Step:
    """Replace the step's operands in order, and with None where there are too few."""
    values = iter(operands)
    args = tuple(next(values, None) for _ in step.args)
    return replace(step, args=args, options=tuple((k, next(values, None)) for k, _ in step.options))


def without_defaults(body: Body) -> Body:
    """Leave out the options that have their default."""

    def tidied(step: Step) -> Step:
        if not step.options or (signature := signature_of(step.function)) is None:
            return step
        defaults = {key: each.default for key, each in signature.parameters.items()}
        options = tuple((k, v) for k, v in step.options if not _is_default(v, defaults[k]))
        return replace(step, options=options)

    return replace(body, steps=tuple(map(tidied, body.steps)))


def _is_default(value: Value, default: Any) -> bool:
    if isinstance(value, Group):
        return isinstance(default, tuple) and value.items == default
    return bool(value == default)
