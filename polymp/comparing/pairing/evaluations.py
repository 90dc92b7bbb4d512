"""Pairing two runs' evaluations, of which either may have some that the other lacks."""

from __future__ import annotations

from collections import defaultdict

from polymp.comparing.trace import Record, Trace


def paired_evaluations(reference: Trace, other: Trace) -> list[tuple[Record, Record]]:
    """Pair those that follow the same step and have the same input, in the reference's order.

    Two scripts may pass one batch in different forms. So if both evaluate equally often after a
    step, and no inputs match, their first evaluations are paired.
    """
    by_step: dict[tuple[int, int], tuple[list[Record], list[Record]]] = defaultdict(
        lambda: ([], [])
    )
    for side, trace in enumerate((reference, other)):
        for record in trace.evaluations:
            if not record.setting.get("draws"):  # no two frameworks sample alike
                by_step[record.model, record.step][side].append(record)
    pairs = []
    for ours, theirs in by_step.values():
        by_input = defaultdict(list)
        for record in theirs:
            by_input[record.data].append(record)
        found = [(each, by_input[each.data].pop(0)) for each in ours if by_input[each.data]]
        if not found and len(ours) == len(theirs) and have_one_layout(ours[0], theirs[0]):
            found = [(ours[0], theirs[0])]
        pairs += found
    return pairs


def have_one_layout(first: Record, second: Record) -> bool:
    return first.setting.get("layout") == second.setting.get("layout")
