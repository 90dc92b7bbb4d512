"""Measuring one trace against another, tensor by tensor, in the order of computation."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from polymp.recording import tolerances
from polymp.recording.sketch import Sketch
from polymp.recording.tolerances import EXACT
from polymp.recording.trace import Item, Record, Trace

Phase: TypeAlias = Literal["data", "initial weights", "forward", "backward", "optimizer"]

# A gradient far below the model's others is mostly rounding, as that of a bias before a norm. So
# errors are relative to at least _FAINT times the typical gradient, and the updates of a weight
# whose gradient is under _NOISE times it are not checked.
_FAINT = 1e-2
_NOISE = 1e-2 * _FAINT
_CHANCE_DEVIATIONS = 5


@dataclass(frozen=True)
class Check:
    """The measured difference between two runs in one tensor of one step, and its tolerance."""

    step: int
    phase: Phase
    module: str
    tensor: str
    error: float
    """The relative error in the Euclidean norm, or infinity if the two cannot be compared."""
    tolerance: float
    replayed: bool = False

    @property
    def failed(self) -> bool:
        return not self.error <= self.tolerance

    @property
    def severity(self) -> float:
        return self.error / self.tolerance

    def __str__(self) -> str:
        label = " (from an eager replay)" if self.replayed else ""
        return (
            f"step {self.step}, {self.phase}, module {self.module or '(model)'}, "
            f"{self.tensor}{label}: error {self.error:.2e}, tolerance {self.tolerance:.2e}"
        )


@dataclass
class Comparison:
    """All checks of one trace against a reference, in the order of computation."""

    reference: Trace
    other: Trace
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.other.name} against {self.reference.name}"

    @property
    def first_difference(self) -> Check | None:
        return next((check for check in self.checks if check.failed), None)

    @property
    def verdict(self) -> str:
        if first := self.first_difference:
            return f"First difference: {first} ({self.title})"
        steps = sum(record.step > 0 for record in self.other.records)
        return f"No difference: {len(self.checks)} checks over {steps} steps ({self.title})"


def compare(reference: Trace, other: Trace, tolerance: float | None = None) -> Comparison:
    """Check `other` against `reference`. A given `tolerance` replaces all but the data's."""
    result = Comparison(reference, other)
    models: dict[int, _ModelChecker] = defaultdict(lambda: _ModelChecker(tolerance))
    for expected, actual in itertools.zip_longest(reference.records, other.records):
        if (
            expected is None
            or actual is None
            or (expected.model, expected.step) != (actual.model, actual.step)
        ):
            step = (expected or actual).step
            result.checks.append(
                Check(step, "data", "", "only one run has this step", math.inf, EXACT)
            )
            break
        result.checks += models[expected.model].checks(expected, actual)
    if any(model.layouts_differ for model in models.values()):
        result.notes.append("The layouts differ, so activations are compared by their size alone.")
    if unmatched := sorted(set().union(*(model.unmatched for model in models.values()))):
        result.notes.append(
            f"Only one run has activations of {len(unmatched)} modules, such as {unmatched[0]}."
        )
    for trace in (reference, other):
        if any(record.replayed for record in trace.records):
            result.notes.append(
                f"{trace.name}: losses and weights come from the compiled graph, and outputs and "
                "gradients from an eager replay."
            )
        if trace.dropout:
            result.notes.append(f"{trace.name} was recorded with dropout on.")
    return result


class _ModelChecker:
    """Checks one model's steps in order, and remembers the worst error so far in each phase.

    A tensor inherits the errors of what it was computed from, so its tolerance grows with those.
    """

    def __init__(self, override: float | None) -> None:
        self._override = override  # the user's one tolerance, if given
        self._worst = {"forward": 0.0, "backward": 0.0, "optimizer": 0.0}
        self._weights: dict[tuple[str, str, str], tuple[Sketch, Sketch]] = {}
        self._noisy: set[tuple[str, str]] = set()
        self._gradient_errors: dict[tuple[str, str], float] = {}
        self.layouts_differ = False
        self.unmatched: set[str] = set()

    def checks(self, expected: Record, actual: Record) -> Iterator[Check]:
        self._limits = tolerances.for_precisions(
            *(r.setting.get("precision") for r in (expected, actual))
        )
        self._step, self._replayed = expected.step, expected.replayed or actual.replayed
        if expected.items and actual.items and expected.step:
            self.layouts_differ |= expected.setting.get("layout") != actual.setting.get("layout")
        pairs = list(self._paired(expected, actual))
        if expected.step:
            yield self._data(expected, actual, [pair for pair in pairs if pair[0].kind == "data"])
        yield from (self._output(*pair) for pair in pairs if pair[0].kind == "output")
        if expected.step:
            yield self._loss(expected.loss, actual.loss, has_details=bool(pairs))
        gradients = [item.sketch for item in expected.items if item.kind == "weight_grad"]
        typical = sum(gradients[1:], gradients[0]).rms if gradients else 0.0
        for item, sketch in pairs:
            if item.kind.endswith("_grad"):
                yield self._gradient(item, sketch, typical)
            elif item.kind in ("weight", "buffer"):
                yield from self._weight(item, sketch)

    def _paired(self, expected: Record, actual: Record) -> Iterator[tuple[Item, Sketch | None]]:
        """Yield each item with the other run's sketch of it, or None if only one run has it.

        Frameworks differ in the modules inside a stock layer, so an activation without a partner is
        left out. Data and weights must be in both runs, and a missing gradient counts as zero.
        """
        if not (expected.items and actual.items):
            return
        found = {item.key: item for item in actual.items}
        matched = [(item, found.pop(item.key, None)) for item in expected.items]
        for item, other in [*matched, *((item, None) for item in found.values())]:
            if other or item.kind in ("data", "weight", "buffer"):
                yield item, other.sketch if other else None
            elif item.kind == "weight_grad":
                yield item, item.sketch.scaled(0)
            elif item.kind == "output":
                self.unmatched.add(item.module or "(model)")

    def _data(
        self, expected: Record, actual: Record, pairs: list[tuple[Item, Sketch | None]]
    ) -> Check:
        reordered = expected.rows == actual.rows
        if expected.data == actual.data or (reordered and self.layouts_differ):
            return Check(self._step, "data", "", "batch", 0.0, EXACT)
        # Floats that a framework has prepared may differ in their last bit.
        errors = [_error(item.sketch, other) for item, other in pairs if not self.layouts_differ]
        error = max(errors, default=0.0) or math.inf
        what = "the batch's rows in another order" if reordered else "batch"
        return Check(self._step, "data", "", what, error, EXACT)

    def _output(self, item: Item, other: Sketch | None) -> Check:
        error = _error(item.sketch, other, by_size=self.layouts_differ)
        return self._check("forward", item.module, f"output{item.name}", error, self._replayed)

    def _loss(self, expected: float, actual: float, has_details: bool) -> Check:
        error = _error(Sketch.scalar(expected), Sketch.scalar(actual))
        if has_details:
            return self._check("forward", "", "loss", error)
        return Check(
            self._step, "forward", "", "loss", error, self._override or self._limits.ceiling
        )

    def _gradient(self, item: Item, other: Sketch | None, typical: float) -> Check:
        module, floor = item.module, 0.0
        if item.kind == "weight_grad":
            what, floor = f"gradient of {item.name}", _FAINT * typical
            if 0 < item.sketch.rms < max(_NOISE, self._limits.forward) * typical:
                self._noisy.add((item.module, item.name))
        elif item.consumers:
            module, what = ", ".join(item.consumers), "gradient of the input"
        else:
            what = f"gradient of output{item.name}"
        by_size = self.layouts_differ and item.kind != "weight_grad"
        error = _error(item.sketch, other, floor, by_size)
        if item.kind != "weight_grad":
            return self._check("backward", module, what, error, self._replayed)
        self._gradient_errors[item.module, item.name] = error
        limits, upstream = self._limits, max(self._worst.values())
        tolerance = self._override or limits.after(
            limits.backward, upstream, tolerances.SUMMED_JUMP
        )
        return Check(self._step, "backward", module, what, error, tolerance, self._replayed)

    def _weight(self, item: Item, other: Sketch | None) -> Iterator[Check]:
        expected, before = item.sketch, self._weights.get(item.key)
        error, place = _error(expected, other), (item.module, item.name)
        if other is not None:
            self._weights[item.key] = expected, other
        if other is None or before is None:
            what = item.name if other else f"{item.name}, which only one run has"
            yield Check(
                self._step, "initial weights", item.module, what, error, self._override or EXACT
            )
        elif item.kind == "buffer":
            yield self._check("forward", *place, _error(expected, other, floor=_FAINT))
        elif place not in self._noisy:
            yield from self._update(place, (expected, other), before)

    def _update(
        self, place: tuple[str, str], now: tuple[Sketch, Sketch], before: tuple[Sketch, Sketch]
    ) -> Iterator[Check]:
        """Check a weight's change in this step, and then the change of its norm."""
        size = max(now[0].norm, now[1].norm) or 1.0
        changes = [new + old.scaled(-1) for new, old in zip(now, before, strict=True)]
        error = changes[0].distance(changes[1]) / size
        share = self._limits.of_update(self._gradient_errors.get(place, 0.0), now[0].count)
        tolerance = share * now[0].distance(before[0]) / size + EXACT
        yield Check(self._step, "optimizer", *place, error, self._override or tolerance)
        self._worst["optimizer"] = max(self._worst["optimizer"], _error(*now))
        growth = [new.norm - old.norm for new, old in zip(now, before, strict=True)]
        by_chance = _CHANCE_DEVIATIONS * error / math.sqrt(max(now[0].count, 1))
        # A weight that is mostly made of its updates has their errors in its norm as well.
        inherited = tolerance * _error(*now) + error * now[0].distance(before[0]) / size
        allowed = self._limits.weight_norm + by_chance + inherited
        norm = abs(growth[0] - growth[1]) / size
        yield Check(
            self._step,
            "optimizer",
            place[0],
            f"norm of {place[1]}",
            norm,
            self._override or allowed,
        )

    def _check(
        self, phase: Phase, module: str, tensor: str, error: float, replayed: bool = False
    ) -> Check:
        """Build a check whose tolerance follows the errors upstream, and note its own error."""
        worst, limits = self._worst, self._limits
        if phase == "forward":
            floor, upstream = limits.forward, max(worst["forward"], worst["optimizer"])
        else:
            floor, upstream = limits.backward, max(worst.values())
        tolerance = limits.after(floor, upstream, tolerances.JUMP)
        worst[phase] = max(worst[phase], error)
        return Check(
            self._step, phase, module, tensor, error, self._override or tolerance, replayed
        )


def _error(
    expected: Sketch, actual: Sketch | None, floor: float = 0.0, by_size: bool = False
) -> float:
    """Estimate the relative error between two tensors from their sketches.

    `floor` is the least root mean square that the error is relative to. `by_size` compares only the
    root mean squares, for tensors whose elements the two runs arrange differently.
    """
    if actual is None:
        return math.inf
    if not (math.isfinite(expected.squares) and math.isfinite(actual.squares)):
        return 0.0 if math.isfinite(expected.squares) == math.isfinite(actual.squares) else math.inf
    size = max(expected.rms, actual.rms, floor if math.isfinite(floor) else 0.0)
    if not size:
        return 0.0
    if by_size:
        return abs(expected.rms - actual.rms) / size
    return expected.distance(actual) / (size * math.sqrt(max(expected.count, actual.count, 1)))
