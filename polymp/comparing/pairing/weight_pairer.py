"""Pairing the weights and buffers of two models.

Each pass sorts the tensors that are still free into groups by some evidence, and pairs those of a
group that leaves no doubt. The strongest evidence goes first.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import TypeAlias

from polymp.comparing.pairing.outline import Call, Outline
from polymp.comparing.pairing.weights import Weight, WeightPair
from polymp.comparing.result import Basis
from polymp.comparing.tolerances import EXACT, GROSS
from polymp.comparing.trace import Item

Evidence: TypeAlias = Callable[[Weight], Hashable]
"""Gives what a weight must have in common with its partner, or None if that says nothing."""


class WeightPairer:
    """Finds `pairs` among two lists of weights, and leaves the others in `free`."""

    def __init__(self, reference: list[Weight], other: list[Weight]) -> None:
        self.free = [reference, other]
        self.pairs: list[WeightPair] = []
        self._layer_pairs: dict[tuple[Outline, tuple[str, str]], int] = {}

    def run(self) -> None:
        names = [{(each.name, each.group) for each in side} for side in self.free]
        if names[0] == names[1]:
            self._pair(lambda weight: weight.name, "name")
        self._pair_by_values()
        self._split_packed()
        self._pair_by_values()
        for likeness in _values, _exact_likeness, _size_and_role, _size:
            self._pair_in_order(self._after_the_same_layer(likeness))
            self._pair_in_order(likeness)
        self._pair(lambda weight: weight.name, "name")
        # What is left has another shape than its partner, which the comparison will report.
        self._pair(self._after_the_same_layer(lambda w: w.kind and (w.kind, w.role)), "order")
        self._pair_siblings()

    def _pair_by_values(self) -> None:
        self._pair(_values, "values")
        self._pair_siblings()
        # Norms start with equal weights, but each has its own output and gradient.
        self._pair(
            lambda w: _fingerprint(w, w.outline.outputs.get(Call(w.holder[0], ""))), "values"
        )
        self._pair(lambda w: _fingerprint(w, w.gradient), "values")
        self._pair_siblings()

    def _pair_siblings(self) -> None:
        """Pair the other tensors of paired layers."""

        def layer_and_role(weight: Weight) -> Hashable:
            number = self._layer_pairs.get((weight.outline, weight.holder))
            return None if number is None else (number, weight.role)

        self._pair(layer_and_role, "order")

    def _split_packed(self) -> None:
        """Cut a tensor in three if the other model has nothing of its size, but of a third's."""
        sizes = [Counter(each.initial.sketch.count for each in side) for side in self.free]
        for side, other in (0, sizes[1]), (1, sizes[0]):
            split = []
            for weight in self.free[side]:
                count = weight.initial.sketch.count
                is_packed = other[count // 3] >= 3 and not other[count]
                split += (is_packed and weight.thirds()) or [weight]
            self.free[side] = split

    def _after_the_same_layer(self, likeness: Evidence) -> Evidence:
        """Add to some evidence the paired layer that runs last before a weight's own."""
        before: dict[Weight, int | None] = {}
        for side, free in enumerate(self.free):
            last = None
            for each in sorted(
                [*free, *(p.sides[side] for p in self.pairs)], key=lambda w: w.place
            ):
                before[each] = last = self._layer_pairs.get((each.outline, each.holder), last)
        return lambda weight: (likeness(weight), before[weight]) if likeness(weight) else None

    def _pair(self, evidence: Evidence, basis: Basis) -> None:
        for first, second in self._groups(evidence):
            if len(first) == len(second) == 1:
                self._add(first[0], second[0], basis)

    def _pair_in_order(self, evidence: Evidence) -> None:
        """Pair equally many weights by name if that fits, and else by the order of their layers."""
        for first, second in self._groups(
            lambda each: None if each.is_constant else evidence(each)
        ):
            named = {(each.name, each.view): each for each in second}
            if named.keys() == {(each.name, each.view) for each in first}:
                for each in first:
                    self._add(each, named[each.name, each.view], "name")
            elif len(first) == len(second) and all(map(_have_an_order, (first, second))):
                for pair in zip(first, second, strict=True):
                    self._add(*pair, "order")
        self._pair_siblings()

    def _groups(self, evidence: Evidence) -> list[tuple[list[Weight], list[Weight]]]:
        """Sort both models' free weights into groups that share some evidence."""
        groups: dict[Hashable, tuple[list[Weight], list[Weight]]] = defaultdict(lambda: ([], []))
        for side, free in enumerate(self.free):
            for weight in free:
                if (shared := evidence(weight)) is not None:
                    groups[weight.stored.kind, weight.group, shared][side].append(weight)
        return list(groups.values())

    def _add(self, first: Weight, second: Weight, basis: Basis) -> None:
        self.free[0].remove(first)
        self.free[1].remove(second)
        layers = [(each.outline, each.holder) for each in (first, second)]
        if not any(layer in self._layer_pairs for layer in layers):
            self._layer_pairs |= dict.fromkeys(layers, len(self.pairs))
        if first.name == second.name:
            basis = "name"
        sides = min(itertools.product(first.arrangements(), second.arrangements()), key=_misfit)
        self.pairs.append(WeightPair(sides, "--rename" if first.group else basis))


def _values(weight: Weight) -> Hashable:
    """The sum of squares tells tensors apart, however they are arranged."""
    return weight.initial.sketch.count, f"{weight.initial.sketch.squares:.9e}"


def _fingerprint(weight: Weight, computed: Item | None) -> Hashable:
    if computed is None or not computed.sketch.squares:
        return None
    return _values(weight), *(f"{each:.2e}" for each in computed.sketch.sums[:3])


def _exact_likeness(weight: Weight) -> Hashable:
    return weight.initial.shape, weight.initial.sketch.count, weight.kind, weight.role


def _size_and_role(weight: Weight) -> Hashable:
    return _size(weight), weight.role


def _size(weight: Weight) -> Hashable:
    """Format 1 has no shapes, so only the number of elements can be compared with it."""
    return "elements", weight.initial.sketch.count


def _have_an_order(weights: list[Weight]) -> bool:
    """Calls say nothing about the order of one layer's own tensors."""
    return len({weight.holder for weight in weights}) == len(weights)


def _misfit(sides: tuple[Weight, Weight]) -> tuple[bool, ...]:
    """Rank arrangements by their shapes, then their values, and for zeros by their gradients."""
    first, second = (each.initial for each in sides)
    gradients = [each.gradient.sketch for each in sides if each.gradient]
    return (
        first.shape != second.shape,
        first.sketch.error(second.sketch) > EXACT,
        len(gradients) == 2 and gradients[0].error(gradients[1]) > GROSS,
    )
