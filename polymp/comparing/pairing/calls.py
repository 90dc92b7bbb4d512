"""Pairing the calls of two models' layers, once their weights are paired.

Calls are paired, and not layers, since one model may call a ReLU twice where the other has two.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from polymp.comparing.pairing.hints import Hints
from polymp.comparing.pairing.outline import Call, Outline, enclosing
from polymp.comparing.pairing.weights import WeightPair
from polymp.comparing.result import Basis
from polymp.comparing.tolerances import Tolerances

Fit: TypeAlias = Callable[[Call, Call], bool]

_SAME_VALUES = 1e-4
_PASSIVE = ("dropout", "identity")


class CallPairer:
    """Finds `pairs`, from each call of the reference to the other model's and the reason."""

    def __init__(
        self, outlines: Sequence[Outline], weights: Sequence[WeightPair], hints: Hints
    ) -> None:
        self._first, self._second = self._outlines = outlines
        self._weights, self._hints = weights, hints
        self._held = [self._weights_within(side) for side in (0, 1)]
        self._free = [dict.fromkeys(outline.outputs) for outline in outlines]
        self.pairs: dict[Call, tuple[Call, Basis]] = {}

    def run(self, by_name: bool, limits: Tolerances) -> None:
        """Pair the calls. With `by_name`, the weights have the same names in both models."""
        self._pair(lambda call, _: None if call.module else call, "name")
        self._pair(self._renamed, "--rename")
        if by_name:
            is_one_model = self._first.outputs.keys() == self._second.outputs.keys()
            self._pair(lambda call, _: call, "name", lambda *c: is_one_model or self._is_alike(*c))
        # From the closest values on, since several nested blocks may hold the same weights.
        errors = _SAME_VALUES, *(limits.forward * factor for factor in (1, 3, 10))
        close: list[Fit] = [
            functools.partial(self._is_within, e) for e in errors if e >= _SAME_VALUES
        ]
        for fit in *close, self._is_same_step, self._has_same_size:
            self._pair(lambda call, side: self._held[side].get(call.module), "weights", fit)
        for fit in close:
            self._pair(self._type_without_weights, "values", fit)
        stretches = self._stretches()
        for fit in self._is_alike, self._is_substitute:
            self._pair(lambda call, side: stretches[side].get(call), "order", fit)

    def is_firm(self, first: Call, second: Call) -> bool:
        """Whether two calls must give the same result, as those of one layer with weights must."""
        held = self._held[0].get(first.module)
        is_same_layer = held is not None and held == self._held[1].get(second.module)
        return is_same_layer and self._is_same_step(first, second)

    def _pair(
        self, evidence: Callable[[Call, int], Hashable], basis: Basis, fit: Fit | None = None
    ) -> None:
        """Give each free call the first free one that shares some evidence with it, and fits."""
        candidates: dict[Hashable, list[Call]] = defaultdict(list)
        for call in self._free[1]:
            if (shared := evidence(call, 1)) is not None:
                candidates[shared, self._hints.group(call.module, 1)].append(call)
        for call in list(self._free[0]):
            group = candidates[evidence(call, 0), self._hints.group(call.module, 0)]
            if partner := next((each for each in group if not fit or fit(call, each)), None):
                group.remove(partner)
                del self._free[0][call], self._free[1][partner]
                self.pairs[call] = partner, "name" if call == partner else basis

    def _weights_within(self, side: int) -> dict[str, frozenset[int]]:
        """Return the numbers of the paired parameters in each layer that has any, at any depth."""
        numbers: dict[str, set[int]] = defaultdict(set)
        for number, pair in enumerate(self._weights):
            if pair.sides[side].stored.kind == "weight":
                numbers[pair.sides[side].name].add(number)
        within: dict[str, set[int]] = defaultdict(set)
        for module, layer in self._outlines[side].layers.items():
            for outer in module, *enclosing(module):
                within[outer].update(*(numbers[name] for name in layer.tensors))
        return {module: frozenset(held) for module, held in within.items() if held}

    def _stretches(self) -> list[dict[Call, int]]:
        """Number each call of a layer without weights by the last paired layer with weights."""
        marks = [
            (first, second)
            for first, (second, _) in self.pairs.items()
            if first.module in self._held[0]
            if self._first.is_leaf(first.module) or self._second.is_leaf(second.module)
        ]
        found: list[dict[Call, int]] = [{}, {}]
        for side, outline in enumerate(self._outlines):
            numbers, last = {mark[side]: number for number, mark in enumerate(marks)}, -1
            for call in outline.outputs:
                last = numbers.get(call, last)
                if call.module not in self._held[side]:
                    found[side][call] = last
        return found

    def _renamed(self, call: Call, side: int) -> Hashable:
        """Only a layer that a rename names itself has a label that its parent lacks."""
        label = functools.partial(self._hints.group, side=side)
        is_named = label(call.module) != label(call.module.rpartition(".")[0])
        return call.suffix if is_named else None

    def _type_without_weights(self, call: Call, side: int) -> Hashable:
        return None if call.module in self._held[side] else self._type(call, side)

    def _type(self, call: Call, side: int) -> str:
        return self._outlines[side].layer(call.module).type.lower()

    def _has_same_size(self, first: Call, second: Call) -> bool:
        return self._first.outputs[first].sketch.count == self._second.outputs[second].sketch.count

    def _is_within(self, error: float, first: Call, second: Call) -> bool:
        expected, actual = self._first.outputs[first], self._second.outputs[second]
        return expected.sketch.error(actual.sketch) < error

    def _is_same_step(self, first: Call, second: Call) -> bool:
        """Whether both are innermost layers of one kind, which run equally often."""
        return self._nature(first, 0) == self._nature(second, 1) and self._first.is_leaf(
            first.module
        )

    def _nature(self, call: Call, side: int) -> Hashable:
        outline = self._outlines[side]
        return (
            outline.is_leaf(call.module),
            outline.layer(call.module).kind,
            outline.calls[call.module],
        )

    def _is_alike(self, first: Call, second: Call) -> bool:
        types = self._type(first, 0), self._type(second, 1)
        if all(types) and types[0] != types[1]:
            return False
        return self._has_same_size(first, second) or not types[0].startswith(_PASSIVE)

    def _is_substitute(self, first: Call, second: Call) -> bool:
        """Whether one may stand for the other, as a hand-written GELU does for the stock one."""
        types = self._type(first, 0), self._type(second, 1)
        return (
            self._has_same_size(first, second)
            and self._first.is_leaf(first.module)
            and self._second.is_leaf(second.module)
            and not any(each.startswith(_PASSIVE) for each in types)
        )
