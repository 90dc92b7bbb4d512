"""Checking one model's steps, tensor by tensor, in the order of computation."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from polymp.comparing import framework_differences, tolerances
from polymp.comparing.checking import drops, flips
from polymp.comparing.checking.batches import BatchChecker
from polymp.comparing.checking.optimizers import SettingsChecker
from polymp.comparing.checking.updates import History, Measure, UpdateSizes
from polymp.comparing.pairing.borders import other_borders
from polymp.comparing.pairing.evaluations import have_one_layout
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
_DRIFTED = 0.3
"""The most that later losses and evaluations may be off, as weights and statistics drift."""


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
        self._worst_evaluation = self._output_size = 0.0
        self._drift = 0.0
        """How far the elements of weights that follow mere rounding have moved apart."""
        self.histories: dict[WeightPair, History] = {}
        self.batches = BatchChecker(pairing.layouts_differ)
        self.withdrawn = {match.expected.key: match for match in other_borders(pairing)}
        self.rearranged: dict[str, None] = {}
        """The modules with an output that could only be compared by its size."""
        self.biased_variances: dict[str, None] = {}
        """The runs whose batch norms were excused for that habit."""
        self.flip: Check | None = None
        """The first gradient that rounding flipped."""
        self.drifted_from = 0
        """The step, if any, from which the weights' distance has widened the loss's tolerance."""
        self._has_changed_sign = False
        self.settings, self._sizes = SettingsChecker(pairing.runs), UpdateSizes()
        self._variance_bias: dict[str, float] = {}
        """For each of the reference's batch norms, how far that habit may put evaluation off."""
        firsts = [outline.first for outline in pairing.outlines]
        masks = {each.setting.get("masks") for each in firsts}
        has_masks = any(item.kind == "dropout" for each in firsts for item in each.items)
        self.masks_differ = masks == {"shared", "keyed"} and has_masks
        """Whether one trace has the masks of format 2, so that the runs part at the first."""

    def findings(self, expected: Record, actual: Record) -> Iterator[Finding]:
        self._begin(expected, actual)
        if expected is self.pairing.outlines[0].initial:
            yield from self._initial_weights()
            return
        if batch := self.batches.check(expected, actual):
            yield Finding(batch)
        if self.masks_differ:
            yield from self._outputs_before_dropout()
            return
        different_settings = list(self._different_settings())
        loss = self._loss_error()
        if expected.items and actual.items:
            yield from self._outputs()
            yield self._following("forward", None, "loss", loss)
            yield from self._gradients()
            yield from self._new_weights()
        else:
            yield self._finding("forward", None, "loss", loss, self._drifted_ceiling())
            yield from self._later_weights()
        yield from self._added_weights()
        yield from different_settings[:1]

    def of_evaluation(self, expected: Record, actual: Record) -> Iterator[Finding]:
        """Check an evaluation, which inherits the errors of the weights and the statistics."""
        self._begin(expected, actual)
        if self.masks_differ:
            return
        biases, by_size = self._variance_bias, not have_one_layout(expected, actual)
        limits = replace(self._limits, ceiling=self._drifted_ceiling(*biases.values()))
        found: list[tuple[Match | None, str, float]] = []
        for item in expected.items:
            if item.kind == "output" and (match := self._activation(item)):
                match = replace(match, by_size=match.by_size or by_size)
                found.append((match, f"output{item.name}", match.error()))
        # Without the layers in between, one tensor inherits the errors of them all.
        has_layers = any(match and match.expected.module for match, _, _ in found)
        jump = tolerances.JUMP if has_layers else tolerances.SUMMED_JUMP
        if expected.evaluation == actual.evaluation == "loss":
            found.append((None, "loss", self._loss_error()))
        upstream = max(self._worst["forward"], self._worst["optimizer"])
        if not has_layers:
            upstream = max(upstream, self._worst_evaluation, *biases.values())
        for match, what, error in found:
            upstream = max(upstream, biases.get(match.expected.module, 0.0) if match else 0.0)
            tolerance = limits.after(limits.forward, upstream, jump) + self._shift(match)
            yield self._finding("evaluation", match, what, error, tolerance)
            upstream = max(upstream, error)
            self._worst_evaluation = max(self._worst_evaluation, error)

    def _begin(self, *records: Record) -> None:
        self._records = records[0], records[1]
        self._limits = tolerances.for_precisions(*(r.setting.get("precision") for r in records))
        if self.flip:
            self._limits = replace(self._limits, ceiling=flips.CEILING)
        self._has_changed_sign = False

    def _loss_error(self) -> float:
        """A loss near zero may be a sum of large terms, and keeps the rounding errors of those."""
        own = [x.sketch.rms for x in self._records[0].items if x.kind == "output" and not x.module]
        self._output_size = min(own, default=self._output_size)
        expected, actual = (Sketch.scalar(each.loss) for each in self._records)
        return expected.error(actual, self._output_size / tolerances.JUMP)

    def _drifted_ceiling(self, *others: float) -> float:
        """Weights that have passed each step's check may still lie far apart in the end."""
        drift = tolerances.JUMP * max((self._worst["optimizer"], *others))
        return max(self._limits.ceiling, min(drift, _DRIFTED))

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
                self._has_changed_sign |= flips.has_changed_sign(match)
                if match.by_size and not self.pairing.layouts_differ:
                    self.rearranged[item.module] = None
                    # Its true error is unknown, and what follows inherits it.
                    self._worst["forward"] = max(self._worst["forward"], self._limits.forward)
                if expected is self.pairing.outlines[0].first and not item.name:
                    yield from self._epsilon(match)

    def _outputs_before_dropout(self) -> Iterator[Finding]:
        expected, actual = (
            {item.key for item in itertools.takewhile(lambda i: i.kind != "dropout", each.items)}
            for each in self._records
        )
        for item in self._records[0].items if self._records[0].step == 1 else ():
            match = item.kind == "output" and item.key in expected and self._activation(item)
            if match and match.actual.key in actual:
                yield self._following("forward", match, f"output{item.name}", match.error())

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
        if check.failed and flips.differs_in_few_elements(match, check.tolerance):
            cause = flips.CAUSE
            # Wide tolerances would hide a wrong optimizer, were its settings not compared.
            if self._has_changed_sign and not (self._override or self.settings.unknown):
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

    def _different_settings(self) -> Iterator[Finding]:
        for pair in self.pairing.weights:
            if cause := self.settings.difference(pair, self._records):
                step, what = self._records[0].step, f"optimizer's settings for {pair.label}"
                check = Check(step, "optimizer", pair.modules, what, math.inf, EXACT)
                yield Finding(check, cause=cause)

    def _note_weights(self) -> list[tuple[WeightPair, Match]]:
        """Add this step's values to the histories, and return the pairs that have any."""
        matches = []
        for pair in sorted(self.pairing.weights, key=lambda p: p.sides[0].stored.kind != "buffer"):
            first, second = (w.at(r) for w, r in zip(pair.sides, self._records, strict=True))
            if first and second:
                self.histories[pair].values.append((first.sketch, second.sketch))
                matches.append((pair, Match(first, second, weights=pair)))
        return matches

    def _note_drift(self, pair: WeightPair, match: Match) -> None:
        first, second = match.expected.sketch, match.actual.sketch
        if self.histories[pair].is_noise:
            self._drift = max(self._drift, first.distance(second) / math.sqrt(first.count or 1))
        else:
            self._worst["optimizer"] = max(self._worst["optimizer"], match.error())

    def _later_weights(self) -> Iterator[Finding]:
        """Check the weights in a step that has no gradients."""
        matches = [each for each in self._note_weights() if each[1].expected.kind == "weight"]
        trained = [(pair, match) for pair, match in matches if not self.histories[pair].is_noise]
        for pair, match in trained:
            yield self._update(pair, match, self.histories[pair].rough_update(self._limits))
        if trained:
            histories = [self.histories[pair] for pair, _ in trained]
            yield self._finding("optimizer", None, *self._sizes.check(histories, self._limits))
        for pair, match in matches:
            self._note_drift(pair, match)
        if self._drifted_ceiling() > self._limits.ceiling:
            self.drifted_from = self.drifted_from or self._records[0].step

    def _new_weights(self) -> Iterator[Finding]:
        matches, trained = self._note_weights(), []
        for pair, match in matches:
            history = self.histories[pair]
            if match.expected.kind == "buffer":
                yield self._buffer(pair, match)
                continue
            if not history.is_noise:
                yield from (
                    self._update(pair, match, m) for m in history.whole_update(self._limits)
                )
                history.rough_update(self._limits)  # later steps are held against this one
                trained.append(history)
            self._note_drift(pair, match)
        self._sizes.check(trained, self._limits)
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
            for item in (*record.items, *record.weights)
            if item.kind in ("weight", "buffer") and not outline.initial.find(item.key)
            if not hints.is_ignored(full_name(item.module, item.name))
        }
        # A later step of format 2 has no weights, and one of format 3 no buffers.
        kinds = [{item.kind for item in (*r.items, *r.weights)} for r in self._records]
        is_detailed = all(record.items for record in self._records)
        for key, item in added.items():
            if not (is_detailed or all(item.kind in each for each in kinds)):
                continue
            first, second = (record.find(key) for record in self._records)
            match = Match(first or item, second or item)
            error = match.error() if first and second else math.inf
            what = f"{item.name}, which was added later"
            yield self._finding("optimizer", match, what, error, self._limits.ceiling)

    def _update(self, pair: WeightPair, match: Match, measure: Measure) -> Finding:
        what, error, tolerance = measure
        found = self._finding("optimizer", match, f"{what} of {pair.label}", error, tolerance)
        cause = self.settings.difference(pair, self._records) if found.check.failed else ""
        return replace(found, cause=cause)

    def _buffer(self, pair: WeightPair, match: Match) -> Finding:
        error = match.error(_FAINT)
        excuse = framework_differences.excuse_variance(
            pair, self.histories[pair].values[-2:], self._records
        )
        if excuse and excuse.error < error:
            self.biased_variances[excuse.run], error = None, excuse.error
            self._variance_bias[pair.modules[0]] = excuse.bias
        return self._following("forward", match, pair.label, error)

    def _following(self, phase: Phase, match: Match | None, what: str, error: float) -> Finding:
        """Check a tensor whose tolerance follows the errors upstream, and note its own error."""
        worst, limits = self._worst, self._limits
        if phase == "forward":
            floor, upstream = limits.forward, max(worst["forward"], worst["optimizer"])
        else:
            floor, upstream = limits.backward, max(worst.values())
        tolerance = limits.after(floor, upstream, tolerances.JUMP)
        shift = self._shift(match) if phase == "forward" else 0.0
        worst[phase] = max(worst[phase], error - shift)
        return self._finding(phase, match, what, error, tolerance + shift)

    def _shift(self, match: Match | None) -> float:
        """A bias that drifts before a norm shifts the tensors between the two."""
        size = match.expected.sketch.rms if match else 0.0
        return tolerances.DRIFT * self._drift / size if size > 0 else 0.0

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
