"""Checking one model's steps, tensor by tensor, in the order of computation."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from polymp.comparing import framework_differences, tolerances
from polymp.comparing.checking import drops, flips
from polymp.comparing.checking.batches import BatchChecker
from polymp.comparing.checking.guesses import wrong_guesses
from polymp.comparing.checking.updates import History, Measure
from polymp.comparing.pairing.hints import full_name
from polymp.comparing.pairing.model import Match, Pairing
from polymp.comparing.pairing.weights import WeightPair
from polymp.comparing.result import Check, Phase
from polymp.comparing.sketch import Sketch
from polymp.comparing.tolerances import EXACT
from polymp.comparing.trace import Item, Kind, Record

# A gradient far below the model's others is mostly rounding, as that of a bias before a norm. So
# errors are relative to at least _FAINT times the typical gradient, and the updates of a weight
# whose gradient is under _NOISE times it are not checked.
_FAINT = 1e-2
_NOISE = 1e-2 * _FAINT


@dataclass(frozen=True)
class Finding:
    """A check, with the tensors behind it or with its cause, where that is plain."""

    check: Check
    match: Match | None = None
    cause: str = ""


class ModelChecker:
    """Checks one model's steps in order, and remembers the worst error so far in each phase.

    A tensor inherits the errors of what it was computed from, so its tolerance grows with those.
    """

    def __init__(self, pairing: Pairing, override: float | None) -> None:
        self.pairing = pairing
        self._override = override  # the user's one tolerance, if given
        self._worst = {"forward": 0.0, "backward": 0.0, "optimizer": 0.0}
        self._drift = 0.0
        """How far the elements of weights that follow mere rounding have moved apart."""
        self.histories: dict[WeightPair, History] = {}
        self.batches = BatchChecker(pairing.layouts_differ)
        self.withdrawn = {match.expected.key: match for match in wrong_guesses(pairing)}
        self.rearranged: dict[str, None] = {}
        """The modules with an output that could only be compared by its size."""
        self.biased_variances: dict[str, None] = {}
        """The runs whose batch norms were excused for that habit."""
        self.flip: Check | None = None
        """The first gradient that rounding flipped."""
        self._audit = flips.OptimizerAudit(pairing)

    def findings(self, expected: Record, actual: Record) -> Iterator[Finding]:
        self._records = expected, actual
        self._limits = tolerances.for_precisions(
            *(r.setting.get("precision") for r in self._records)
        )
        if self.flip:
            self._limits = replace(self._limits, ceiling=flips.CEILING)
        if expected is self.pairing.outlines[0].initial:
            yield from self._initial_weights()
            return
        if batch := self.batches.check(expected, actual):
            yield Finding(batch)
        loss = Sketch.scalar(expected.loss).error(Sketch.scalar(actual.loss))
        if not (expected.items and actual.items):
            yield self._finding("forward", None, "loss", loss, self._limits.ceiling)
            return
        yield from self._outputs()
        yield self._following("forward", None, "loss", loss)
        yield from self._gradients()
        yield from self._new_weights()
        yield from self._added_weights()
        number = self.pairing.outlines[0].number_of(expected)
        for pair, cause in self._audit.differences(number) if self.flip else ():
            what = f"update of {pair.label}"
            check = Check(expected.step, "optimizer", pair.modules, what, math.inf, EXACT)
            yield Finding(check, cause=cause)

    def _initial_weights(self) -> Iterator[Finding]:
        for pair in self.pairing.weights:
            match = Match(pair.sides[0].initial, pair.sides[1].initial, weights=pair)
            self.histories[pair] = History((match.expected.sketch, match.actual.sketch))
            yield self._finding("initial weights", match, pair.label, match.error(), EXACT)

    def _outputs(self) -> Iterator[Finding]:
        expected = self._records[0]
        wrong_drops = drops.mismatches(self.pairing, self._records)
        for place, item in enumerate(expected.items):
            while wrong_drops and wrong_drops[0].place <= place:
                wrong = wrong_drops.pop(0)
                yield Finding(wrong.check, cause=wrong.cause)
            if item.kind == "output" and (match := self._activation(item)):
                yield self._following("forward", match, f"output{item.name}", match.error())
                if match.by_size and not self.pairing.layouts_differ:
                    self.rearranged[item.module] = None
                    # Its true error is unknown, and what follows inherits it.
                    self._worst["forward"] = max(self._worst["forward"], self._limits.forward)
                if expected is self.pairing.outlines[0].first and not item.name:
                    yield from self._epsilon(match)

    def _activation(self, item: Item) -> Match | None:
        if item.key in self.withdrawn or ("output", item.module, item.name) in self.withdrawn:
            return None
        return self.pairing.match(item, self._records[1])

    def _epsilon(self, match: Match) -> Iterator[Finding]:
        """A wrong epsilon may change a norm's output by less than rounding does, until later."""
        sides = zip(self.pairing.outlines, match.modules, strict=True)
        layers = [outline.layer(module) for outline, module in sides]
        first, second = (layer.settings.get("epsilon") for layer in layers)
        are_norms = all("norm" in layer.type.lower() for layer in layers)
        if (
            are_norms
            and isinstance(first, float)
            and isinstance(second, float)
            and not self._override
        ):
            error = Sketch.scalar(first).error(Sketch.scalar(second))
            yield self._finding("forward", match, "epsilon", error, EXACT)

    def _gradients(self) -> Iterator[Finding]:
        expected = self._records[0]
        sketches = [item.sketch for item in expected.items if item.kind == "weight_grad"]
        typical = sum(sketches[1:], sketches[0]).rms if sketches else 0.0
        places = {item.key: place for place, item in enumerate(expected.items)}
        matches = [
            self._activation(item)
            for item in expected.items
            if item.kind in ("output_grad", "input_grad")
        ]
        matches += [self._weight_gradient(pair) for pair in self.pairing.weights]
        in_order = sorted(filter(None, matches), key=lambda m: places.get(m.expected.key, math.inf))
        for match in in_order:
            if match.weights:
                yield self._check_weight_gradient(match, match.weights, typical)
            else:
                yield self._check_activation_gradient(match)

    def _check_activation_gradient(self, match: Match) -> Finding:
        found = self._following("backward", match, "gradient of the input", match.error())
        check, cause = found.check, ""
        if all(readers := (match.expected.consumers, match.actual.consumers)):
            check = replace(check, modules=(", ".join(readers[0]), ", ".join(readers[1])))
        elif match.expected.kind == "output_grad":
            check = replace(check, tensor=f"gradient of output{match.expected.name}")
        if check.failed and not self._override and flips.is_flip(match, check.tolerance):
            cause = flips.UNEXCUSED
            if self._audit.is_possible:
                self.flip = self.flip or check
                self._limits = replace(self._limits, ceiling=flips.CEILING)
                check = replace(check, tolerance=flips.CEILING)
        return Finding(check, match, cause)

    def _weight_gradient(self, pair: WeightPair) -> Match | None:
        """A missing gradient counts as zero."""
        if pair.sides[0].stored.kind != "weight":
            return None
        both = [
            weight.at(record, "weight_grad")
            or replace(weight.initial, kind="weight_grad", sketch=weight.initial.sketch.zeroed())
            for weight, record in zip(pair.sides, self._records, strict=True)
        ]
        self.histories[pair].gradients.append((both[0].sketch, both[1].sketch))
        return Match(both[0], both[1], weights=pair)

    def _check_weight_gradient(self, match: Match, pair: WeightPair, typical: float) -> Finding:
        history, limits = self.histories[pair], self._limits
        size = max(match.expected.sketch.rms, match.actual.sketch.rms)
        is_noise = 0 < size < max(_NOISE, limits.forward) * typical
        history.is_noise |= is_noise
        is_idle_bias = is_noise and pair.sides[0].role == "bias"
        history.gradient_error = error = match.error(typical if is_idle_bias else _FAINT * typical)
        allowed = limits.after(limits.backward, max(self._worst.values()), tolerances.SUMMED_JUMP)
        return self._finding("backward", match, f"gradient of {pair.label}", error, allowed)

    def _new_weights(self) -> Iterator[Finding]:
        matches = []
        for pair in sorted(self.pairing.weights, key=lambda p: p.sides[0].stored.kind != "buffer"):
            first, second = (w.at(r) for w, r in zip(pair.sides, self._records, strict=True))
            if first and second:
                self.histories[pair].values.append((first.sketch, second.sketch))
                matches.append((pair, Match(first, second, weights=pair)))
        for pair, match in matches:
            history = self.histories[pair]
            if match.expected.kind == "buffer":
                yield self._buffer(pair, match)
            elif history.is_noise:
                apart = match.expected.sketch.distance(match.actual.sketch)
                self._drift = max(self._drift, apart / math.sqrt(match.expected.sketch.count or 1))
            else:
                yield from (
                    self._update(pair, match, m) for m in history.whole_update(self._limits)
                )
                self._worst["optimizer"] = max(self._worst["optimizer"], match.error())
        for pair, match in matches:
            if match.expected.kind == "weight":
                measures = self.histories[pair].sampled_update(self._limits)
                yield from (self._update(pair, match, measure) for measure in measures)

    def _added_weights(self) -> Iterator[Finding]:
        """Check the tensors that a model gained after its first step, which only names can pair."""
        outlines, hints = self.pairing.outlines, self.pairing.hints
        added = {
            item.key: item
            for outline, record in zip(outlines, self._records, strict=True)
            for item in record.items
            if item.kind in ("weight", "buffer") and not outline.find(outline.initial, item.key)
            if not hints.is_ignored(full_name(item.module, item.name))
        }
        for key, item in added.items():
            first, second = (o.find(r, key) for o, r in zip(outlines, self._records, strict=True))
            match = Match(first or item, second or item)
            error = match.error() if first and second else math.inf
            what = f"{item.name}, which was added later"
            yield self._finding("optimizer", match, what, error, self._limits.ceiling)

    def _update(self, pair: WeightPair, match: Match, measure: Measure) -> Finding:
        what, error, tolerance = measure
        return self._finding("optimizer", match, f"{what} of {pair.label}", error, tolerance)

    def _buffer(self, pair: WeightPair, match: Match) -> Finding:
        error = match.error(_FAINT)
        excuse = framework_differences.excuse_variance(
            pair, self.histories[pair].values[-2:], self._records
        )
        if excuse and excuse.error < error:
            self.biased_variances[excuse.run], error = None, excuse.error
        return self._following("forward", match, pair.label, error)

    def _following(self, phase: Phase, match: Match | None, what: str, error: float) -> Finding:
        """Check a tensor whose tolerance follows the errors upstream, and note its own error."""
        worst, limits = self._worst, self._limits
        if phase == "forward":
            floor, upstream = limits.forward, max(worst["forward"], worst["optimizer"])
        else:
            floor, upstream = limits.backward, max(worst.values())
        tolerance = limits.after(floor, upstream, tolerances.JUMP)
        # A bias that drifts before a norm shifts the tensors between the two, and no others.
        size = match.expected.sketch.rms if match and phase == "forward" else 0.0
        shift = tolerances.DRIFT * self._drift / size if size else 0.0
        worst[phase] = max(worst[phase], error - shift)
        return self._finding(phase, match, what, error, tolerance + shift)

    def _finding(
        self, phase: Phase, match: Match | None, what: str, error: float, tolerance: float
    ) -> Finding:
        expected, actual = self._records
        from_graph: tuple[Kind, ...] = ("weight", "buffer")
        replayed = expected.replayed or actual.replayed
        replayed = replayed and match is not None and match.expected.kind not in from_graph
        modules = match.modules if match else ("", "")
        allowed = self._override or tolerance
        return Finding(Check(expected.step, phase, modules, what, error, allowed, replayed), match)
