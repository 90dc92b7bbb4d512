"""Comparing one trace with another: pairing their models, checking each step, and summing up."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterator

from polymp.comparing import omissions
from polymp.comparing.causes import likely_cause
from polymp.comparing.checking.model import Finding, ModelChecker
from polymp.comparing.pairing.evaluations import paired_evaluations
from polymp.comparing.pairing.hints import Hints, names_in
from polymp.comparing.pairing.model import Pairing
from polymp.comparing.pairing.outline import Call, Outline
from polymp.comparing.result import Check, Comparison, Leftover, Phase
from polymp.comparing.tolerances import EXACT
from polymp.comparing.trace import Record, Trace

__all__ = ["Check", "Comparison", "compare"]

_NO_HINTS = Hints()


def compare(
    reference: Trace, other: Trace, tolerance: float | None = None, hints: Hints = _NO_HINTS
) -> Comparison:
    """Check `other` against `reference`. A given `tolerance` replaces all but the data's."""
    result = Comparison(reference, other)
    hints = hints.between(names_in(reference), names_in(other))
    checkers: dict[int, ModelChecker] = {}
    evaluations = paired_evaluations(reference, other)
    waiting: dict[int, deque[tuple[Record, Record]]] = defaultdict(deque)
    for both in evaluations:
        waiting[both[0].model].append(both)
    failures: list[Finding] = []

    def add(findings: list[Finding], checker: ModelChecker, records: tuple[Record, Record]) -> None:
        first = next((each for each in findings if each.check.failed), None)
        if first and not failures:
            failures.append(first)
            result.cause = first.cause or likely_cause(first, checker.pairing, records)
        result.checks += (finding.check for finding in findings)

    def evaluate(model: int, before: float) -> None:
        while waiting[model] and waiting[model][0][0].step < before:
            both = waiting[model].popleft()
            add(list(checkers[model].of_evaluation(*both)), checkers[model], both)

    for expected, actual in itertools.zip_longest(reference.records, other.records):
        if not (
            expected and actual and (expected.model, expected.step) == (actual.model, actual.step)
        ):
            step = (expected or actual).step
            result.checks.append(_failure(step, "data", ("", ""), "only one run has this step"))
            result.cause = result.cause if failures else _lengths(result)
            waiting.clear()
            break
        if is_new := expected.model not in checkers:
            outlines = Outline(reference, expected.model), Outline(other, expected.model)
            checkers[expected.model] = ModelChecker(Pairing(*outlines, hints), tolerance)
        checker = checkers[expected.model]
        evaluate(expected.model, before=expected.step)
        findings = list(checker.findings(expected, actual))
        if is_new:
            findings += _unpaired(checker.pairing, expected)
        add(findings, checker, (expected, actual))
    for model, checker in checkers.items():
        evaluate(model, before=math.inf)
        _add_pairing(result, checker)
        result.notes += _notes_on_model(checker)
        result.omissions += omissions.of_model(checker)
    result.omissions += omissions.of_runs(result, len(evaluations))
    result.notes = list(dict.fromkeys([*result.notes, *_notes_on_runs(reference, other)]))
    return result


def _failure(step: int, phase: Phase, modules: tuple[str | None, str | None], what: str) -> Check:
    return Check(step, phase, modules, what, math.inf, EXACT)


def _lengths(result: Comparison) -> str:
    first, second = (
        f"{trace.name} has {sum(r.step > 0 for r in trace.records)} steps of "
        f"{len({r.model for r in trace.records})} recorded model(s)"
        for trace in (result.reference, result.other)
    )
    return f"{first}, and {second}. Both must take the same steps in the same order."


def _unpaired(pairing: Pairing, initial: Record) -> Iterator[Finding]:
    """Fail a model with a weight that was not compared, or of which nothing was."""
    is_ambiguous = any(pairing.questions())
    for side, weights in enumerate(pairing.unpaired):
        for weight in (each for each in weights if not each.is_constant):
            module = weight.stored.module
            modules = (None, module) if side else (module, None)
            what = "which has no certain partner" if is_ambiguous else "which only one run has"
            cause = (
                "the pairing is ambiguous; see the questions above."
                if is_ambiguous
                else f"{pairing.outlines[1 - side].name} lacks {weight.title}. If it should, pass "
                f"--ignore {weight.name}."
            )
            check = _failure(initial.step, "initial weights", modules, f"{weight.label}, {what}")
            yield Finding(check, cause=cause)
    has_parameters = any(i.kind == "weight" for each in pairing.outlines for i in each.stored)
    paired = [pair for pair in pairing.weights if pair.sides[0].stored.kind == "weight"]
    has_calls = all(each.outputs for each in pairing.outlines)
    if not (paired if has_parameters else pairing.calls or not has_calls):
        check = _failure(initial.step, "initial weights", ("", ""), "nothing was paired")
        yield Finding(check, cause="--ignore leaves no weight, or the models have none in common.")


def _add_pairing(result: Comparison, checker: ModelChecker) -> None:
    pairing = checker.pairing
    withdrawn = [m for key, m in checker.withdrawn.items() if key[0] == "output"]
    checked = {check.modules for check in result.checks}
    dropped = {match.modules for match in withdrawn} - checked
    result.pairs += (pair for pair in pairing.layer_pairs() if pair.modules not in dropped)
    result.leftovers += pairing.leftovers()
    for match in withdrawn:
        for run, item in zip(result.runs, (match.expected, match.actual), strict=True):
            result.leftovers.append(Leftover(run, str(Call.of(item)), "another result"))
    result.questions += pairing.questions()


def _notes_on_model(checker: ModelChecker) -> Iterator[str]:
    for run in checker.biased_variances:
        yield (
            f"{run}: batch norm keeps a biased running variance, over n and not n - 1. "
            "Exactly that known habit is allowed. It widens the tolerances of evaluation."
        )
    if flip := checker.flip:
        yield (
            f"In step {flip.step}, rounding flipped a few gradient elements at "
            f"{flip.place(checker.pairing.runs)}, as it does at a ReLU. The runs drift apart from "
            "there, so later tensors have wide tolerances. Smaller inputs avoid that."
        )


def _notes_on_runs(*traces: Trace) -> Iterator[str]:
    for trace in traces:
        if any(record.replayed for record in trace.records):
            yield (
                f"{trace.name}: losses and weights come from the compiled graph, and outputs and "
                "gradients from an eager replay."
            )
        if any(record.setting.get("precision") != "fp32" for record in trace.records[1:]):
            precision = trace.records[-1].setting.get("precision")
            yield f"{trace.name} ran in {precision}, which has wide tolerances."
