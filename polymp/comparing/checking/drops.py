"""Checking that two runs apply dropout in the same places and at the same rates."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from polymp.comparing.pairing.model import Match, Pairing
from polymp.comparing.pairing.outline import Call, enclosing
from polymp.comparing.result import Check, contrast
from polymp.comparing.tolerances import EXACT
from polymp.comparing.trace import HELD_OFF, UNREAD, Item, Record


@dataclass(frozen=True)
class Mismatch:
    """A failed check, which belongs before the reference's item number `place`."""

    place: int
    check: Check
    cause: str


def mismatches(pairing: Pairing, records: tuple[Record, Record]) -> list[Mismatch]:
    """List the dropouts of a step that the other run lacks, or has elsewhere or at another rate."""
    if {record.setting.get("masks") for record in records} not in ({"keyed"}, {"shared"}):
        return []
    step = _Step(pairing, records)
    found = [*step.of_masks(), *step.of_held_off_rates()]
    return sorted(found, key=lambda each: each.place)


class _Step:
    def __init__(self, pairing: Pairing, records: tuple[Record, Record]) -> None:
        self._pairing, self._records = pairing, records
        self._runs = pairing.runs
        self._drops = [list(self._placed(side)) for side in (0, 1)]

    def _placed(self, side: int) -> Iterator[tuple[int, Item]]:
        """Yield a run's dropouts, each with its place among the reference's items."""
        places = {
            self._pairing.partner(Call.of(item)) if side else Call.of(item): place + 1
            for place, item in enumerate(self._records[0].items)
            if item.kind == "output"
        }
        place = 0
        for item in self._records[side].items:
            if item.kind == "output":
                place = places.get(Call.of(item), place)
            elif item.kind == "dropout" and not self._pairing.hints.is_ignored(item.module):
                yield place, item

    def of_masks(self) -> Iterator[Mismatch]:
        """A mask has the same name in both runs, whichever layer draws it."""
        if self._pairing.layouts_differ and self._records[0].setting["masks"] == "shared":
            return  # in format 2, each rank had masks of its own
        by_mask: dict[str, dict[int, tuple[int, Item]]] = defaultdict(dict)
        for side, drops in enumerate(self._drops):
            for place, item in drops:
                if not item.name.startswith(HELD_OFF):
                    by_mask[item.name][side] = place, item
        for both in by_mask.values():
            side = min(both, key=lambda side: both[side][0])
            place, item = both[side]
            if len(both) == 1:
                yield self._missing(place, item, side)
            elif found := self._differing(
                place, self._pairing.aligned(both[0][1], both[1][1]), side
            ):
                yield found

    def _differing(self, place: int, match: Match, earlier: int) -> Mismatch | None:
        items = match.expected, match.actual
        if match.error() > self._pairing.limits.ceiling:
            if self._pairing.partner_layer(items[0].module, 0) != items[1].module:
                return self._missing(place, items[earlier], earlier)
            cause = (
                f"it gets another input in each run. In {self._runs[0]} it follows "
                f"{self._before(items[0], 0)}, and in {self._runs[1]} {self._before(items[1], 1)}."
            )
            return self._failed(place, match.modules, "input of dropout", match.error(), cause)
        if math.isclose(items[0].rate, items[1].rate, rel_tol=EXACT):
            return None
        # A stock layer drops by itself where its port has a dropout layer inside.
        modules, partner = match.modules, self._pairing.partner_layer(items[0].module, 0)
        if partner and partner in enclosing(modules[1]):
            modules = modules[0], partner
        return self._wrong_rate(place, modules, (items[0].rate, items[1].rate))

    def _before(self, drop: Item, side: int) -> str:
        last = "the model's input"
        for item in self._records[side].items:
            if item.key == drop.key:
                break
            last = str(Call.of(item)) if item.kind == "output" else last
        return last

    def _missing(self, place: int, item: Item, side: int) -> Mismatch:
        partner = self._pairing.partner_layer(item.module, side)
        modules = (partner, item.module) if side else (item.module, partner)
        cause = (
            f"{self._runs[side]} drops here at the rate {item.rate:g}, after "
            f"{self._before(item, side)}, and {self._runs[1 - side]} does not, or with a mask "
            "of another shape."
        )
        return self._failed(place, modules, "dropout", math.inf, cause)

    def of_held_off_rates(self) -> Iterator[Mismatch]:
        """Each rate must also be held off within the other run's counterpart of the layer."""
        for side, drops in enumerate(self._drops):
            for place, item in drops:
                if not item.name.startswith(HELD_OFF) or item.name.endswith(UNREAD):
                    continue
                scopes = (item.module, *enclosing(item.module))
                partners = ((s, self._pairing.partner_layer(s, side)) for s in scopes)
                own, other = next(((s, p) for s, p in partners if p is not None), ("", ""))
                rates = self._rates_within(other, 1 - side)
                if not any(math.isclose(item.rate, rate, rel_tol=EXACT) for rate in rates):
                    theirs = rates[0] if rates else 0.0
                    if side:
                        yield self._wrong_rate(place, (other, own), (theirs, item.rate))
                    else:
                        yield self._wrong_rate(place, (own, other), (item.rate, theirs))

    def _rates_within(self, module: str, side: int) -> list[float]:
        return [
            item.rate
            for _, item in self._drops[side]
            if item.name.startswith(HELD_OFF) and module in (item.module, *enclosing(item.module))
        ]

    def _wrong_rate(
        self, place: int, modules: tuple[str, str], rates: tuple[float, float]
    ) -> Mismatch:
        cause = f"the dropout rate is {contrast(self._runs, *rates)}."
        error = abs(rates[0] - rates[1]) / max(rates)
        return self._failed(place, modules, "dropout rate", error, cause)

    def _failed(
        self,
        place: int,
        modules: tuple[str | None, str | None],
        what: str,
        error: float,
        cause: str,
    ) -> Mismatch:
        step = self._records[0].step
        return Mismatch(place, Check(step, "forward", modules, what, error, EXACT), cause)
