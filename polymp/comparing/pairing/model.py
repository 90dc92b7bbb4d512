"""The pairing of two models as a whole, and the tensors that it brings together in a step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from polymp.comparing import views
from polymp.comparing.pairing.calls import CallPairer
from polymp.comparing.pairing.hints import Hints
from polymp.comparing.pairing.outline import Call, Outline
from polymp.comparing.pairing.weight_pairer import WeightPairer
from polymp.comparing.pairing.weights import Weight, WeightPair, weights_of
from polymp.comparing.result import Basis, LayerPair, Leftover
from polymp.comparing.tolerances import for_precisions
from polymp.comparing.trace import Item, Record
from polymp.support.listing import abridged


@dataclass(frozen=True)
class Match:
    """One tensor of a step in both runs."""

    expected: Item
    actual: Item
    by_size: bool = False
    """Whether the runs arrange it so differently that only its size can be compared."""
    weights: WeightPair | None = None

    @property
    def modules(self) -> tuple[str, str]:
        return self.expected.module, self.actual.module

    def error(self, floor: float = 0.0) -> float:
        return self.expected.sketch.error(self.actual.sketch, floor, self.by_size)


class Pairing:
    """Which weights and calls of two models belong together, and what is left over."""

    def __init__(self, reference: Outline, other: Outline, hints: Hints) -> None:
        self.outlines, self.hints = (reference, other), hints
        self.runs = reference.name, other.name
        self.weights, self.unpaired = self._pair_weights()
        by_name = not any(self.unpaired) and all(each.basis == "name" for each in self.weights)
        self.is_one_model = by_name and reference.outputs.keys() == other.outputs.keys()
        """Whether both runs have the same names throughout, so that no pair is a guess."""
        self._pairer = CallPairer(self.outlines, self.weights, hints)
        self.limits = for_precisions(*(o.first.setting.get("precision") for o in self.outlines))
        self._pairer.run(by_name, self.limits)
        self.calls = {
            call: pair
            for call, pair in self._pairer.pairs.items()
            if not (hints.is_ignored(call.module) or hints.is_ignored(pair[0].module))
        }
        self._by_name = by_name
        self.layouts_differ = any(
            first.items
            and second.items
            and first.setting.get("layout") != second.setting.get("layout")
            for first, second in zip(reference.records[1:], other.records[1:], strict=False)
        )

    def _pair_weights(self) -> tuple[list[WeightPair], list[list[Weight]]]:
        every = [weights_of(each, self.hints, side) for side, each in enumerate(self.outlines)]
        kept = [[w for w in side if not self.hints.is_ignored(w.name)] for side in every]
        pairer = WeightPairer(*kept)
        pairer.run()
        # The partner of an ignored weight is ignored with it, and must not count as left over.
        for side in (0, 1) if self.hints.ignores else ():
            ignored = [each for each in every[side] if self.hints.is_ignored(each.name)]
            sides = [ignored, pairer.free[1]] if side == 0 else [pairer.free[0], ignored]
            rest = WeightPairer(*sides)
            rest.run()
            pairer.free[1 - side] = rest.free[1 - side]
        in_order = sorted(pairer.pairs, key=lambda pair: (pair.sides[0].place, pair.sides[0].name))
        return in_order, pairer.free

    def partner(self, call: Call) -> Call | None:
        if call in self.calls:
            return self.calls[call][0]
        is_new = call not in self.outlines[0].outputs  # it did not run in the first step
        return call if is_new and self._by_name and not self.hints.is_ignored(call.module) else None

    def partner_layer(self, module: str, side: int) -> str | None:
        """Return the other model's layer for a layer of the reference (side 0) or of the other."""
        pairs = ((first.module, second.module) for first, (second, _) in self.calls.items())
        return next((pair[1 - side] for pair in pairs if pair[side] == module), None)

    def is_firm(self, call: Call) -> bool:
        partner = self.partner(call)
        return partner is not None and self._pairer.is_firm(call, partner)

    def match(self, item: Item, actual: Record) -> Match | None:
        """Bring an activation of the reference, or its gradient, together with the other run's."""
        partner = self.partner(Call.of(item))
        other = partner and actual.find(partner.key_like(item))
        return self.aligned(item, other) if other else None

    def aligned(self, expected: Item, actual: Item) -> Match:
        """Allow for two runs that arrange one activation differently."""
        plain = Match(expected, actual, self.layouts_differ)
        if self.layouts_differ or expected.shape is None or actual.shape is None:
            return plain
        turned = [
            Match(first, second)
            for first, second in (
                (expected.seen_as(views.TRANSPOSED), actual),
                (expected, actual.seen_as(views.TRANSPOSED)),
            )
            if first and second and first.shape == second.shape
        ]
        if expected.shape == actual.shape:
            return plain if self.is_one_model else min([plain, *turned], key=Match.error)
        is_same_size = expected.sketch.count == actual.sketch.count
        return turned[0] if turned else Match(expected, actual, by_size=is_same_size)

    def layer_pairs(self) -> list[LayerPair]:
        first, second = self.outlines
        bases: dict[tuple[str, str], Basis] = {}
        for pair in sorted(self.weights, key=lambda pair: pair.basis == "order"):
            bases.setdefault(pair.modules, pair.basis)
        for call, (partner, basis) in self.calls.items():
            bases.setdefault((call.module, partner.module), basis)
        return [
            LayerPair(
                names, (first.layer(names[0]).type, second.layer(names[1]).type), bases[names]
            )
            for names in sorted(bases, key=lambda n: (first.place(n[0]), second.place(n[1])))
        ]

    def leftovers(self) -> Iterator[Leftover]:
        paired_calls = set(self.calls), {partner for partner, _ in self.calls.values()}
        for side, outline in enumerate(self.outlines):
            for weight in self.unpaired[side]:
                kind = "parameter" if weight.stored.kind == "weight" else "buffer"
                shape = f" {list(weight.initial.shape)}" if weight.initial.shape else ""
                yield Leftover(outline.name, weight.title, kind + shape)
            paired = {pair.modules[side] for pair in self.weights}
            for call in outline.outputs:
                if self.hints.is_ignored(call.module):
                    yield Leftover(outline.name, str(call), "ignored")
                elif call not in paired_calls[side] and (call.suffix or call.module not in paired):
                    yield Leftover(
                        outline.name, str(call), outline.layer(call.module).type or "layer"
                    )

    def questions(self) -> Iterator[str]:
        """Ask about the leftover weights of which both models have some of one size."""
        by_size: dict[int, tuple[list[Weight], list[Weight]]] = defaultdict(lambda: ([], []))
        for side, weights in enumerate(self.unpaired):
            for weight in weights:
                if not weight.is_constant:
                    by_size[weight.initial.sketch.count][side].append(weight)
        asked = set()
        for groups in filter(all, by_size.values()):
            names = [list(dict.fromkeys(each.handle for each in group)) for group in groups]
            if (question := tuple(map(tuple, names))) not in asked:
                asked.add(question)
                first, second = self.runs
                yield (
                    f"Which of {abridged(names[0])} ({first}) is which of {abridged(names[1])} "
                    f"({second})? Answer as in --rename {names[0][0]}={names[1][0]}, and leave out "
                    "what has no partner with --ignore NAME."
                )
