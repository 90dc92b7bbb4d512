"""What a comparison has not compared, as phrases for its verdict."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from polymp.comparing.checking.model import ModelChecker
from polymp.comparing.pairing.hints import full_name
from polymp.comparing.result import Comparison, shown
from polymp.comparing.trace import HELD_OFF
from polymp.support.listing import abridged


def of_model(checker: ModelChecker) -> Iterator[str]:
    pairing, outlines = checker.pairing, checker.pairing.outlines
    if checker.masks_differ:
        yield "all that follows the first dropout, since format 2 has other masks (record it again)"
        return
    for outline in outlines:
        is_ignored = pairing.hints.is_ignored
        weights = [is_ignored(full_name(item.module, item.name)) for item in outline.stored]
        calls = [is_ignored(call.module) for call in outline.outputs]
        if any(weights + calls):
            yield (
                f"{sum(weights)} of {len(weights)} weights and {sum(calls)} of {len(calls)} layer "
                "calls, by --ignore"
            )
            break
    if left := [each.name for each in pairing.leftovers() if each.what != "ignored"]:
        yield f"{some(left)}, for lack of a partner"
    if checker.withdrawn:
        modules = (module for _, module, _ in checker.withdrawn)
        yield f"tensors at {some(modules)}, whose borders differ"
    if pairing.layouts_differ or checker.rearranged:
        which = "activations" if pairing.layouts_differ else some(checker.rearranged)
        yield f"the elements of {which}, but for their size"
    if checker.batches.is_one_sided:
        yield "the data"
    if checker.settings.unknown:
        yield f"the optimizer's settings, which are unknown in {some(checker.settings.unknown)}"
    if idle := [pair.sides[0].title for pair, each in checker.histories.items() if each.is_noise]:
        yield f"the updates of {some(idle)}, whose gradient is only rounding"
    if step := checker.flip.step if checker.flip else checker.drifted_from:
        yield f"small differences from step {step} on, where the runs drift apart"
    steps = list(zip(*(outline.records[1:] for outline in outlines), strict=False))
    if brief := [both for both in steps if not all(each.items for each in both)]:
        has_weights = all(each.items or each.weights for each in brief[0])
        what = "activations and gradients" if has_weights else "all but the data and the loss"
        yield f"{what} after step {brief[0][0].step - 1}"


def of_runs(result: Comparison, paired_evaluations: int) -> Iterator[str]:
    traces = result.reference, result.other
    if not any(trace.dropout for trace in traces):
        yield "dropout, which was off"
    items = (item for trace in traces for record in trace.records for item in record.items)
    if held := [i.module for i in items if i.kind == "dropout" and i.name.startswith(HELD_OFF)]:
        yield f"the dropout in {some(held)}, but for its rate"
    if not any(trace.evaluations for trace in traces):
        yield "evaluation, of which the runs have none"
    for trace in traces:
        if (count := len(trace.evaluations)) > paired_evaluations:
            yield f"{count - paired_evaluations} of the {count} evaluations in {trace.name}"


def some(names: Iterable[str]) -> str:
    return abridged([shown(name) for name in dict.fromkeys(names)], most=3)
