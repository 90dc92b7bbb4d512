"""Which steps run only with an optional input, and which fit inside the one that reads them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from polymp.porting.program import (
    INCREMENT,
    Body,
    ByMode,
    Formula,
    Name,
    Step,
    Value,
    names_assigned,
    names_read,
    parts,
)
from polymp.porting.source.loops import COPY, Loop

_RANDOM = ("dropout", "rand", "randn", "attention", "lstm", "gru", "rnn")
_WRITING = (INCREMENT, "batch_norm")
_WIDEST = 76


def optional_needs(
    body: Body, inputs: Iterable[str], optional: Collection[str]
) -> dict[str, frozenset[str]]:
    """Return for each value the optional inputs without which it is not computed."""
    needs = {name: frozenset({name} & {*optional}) for name in inputs}
    for step in body.steps:
        needs |= dict.fromkeys(names_assigned(step.target), needs_of(step, needs))
    # A function's result that only conditional steps read can be skipped with them.
    readers: dict[str, list[frozenset[str]]] = {n: [frozenset()] for n in names_read(body.result)}
    for step in reversed(body.steps):
        if isinstance(step.target, str) and step.target in readers and not _is_ordered(step):
            needs[step.target] |= frozenset.intersection(*readers[step.target])
        for name in names_read(*step.operands):
            readers.setdefault(name, []).append(needs_of(step, needs))
    return needs


def needs_of(step: Step, needs: Mapping[str, frozenset[str]]) -> frozenset[str]:
    names = *names_read(*step.operands), *names_assigned(step.target)
    return frozenset().union(*(needs.get(name, ()) for name in names))


def inlined(
    steps: Sequence[Step],
    result: Value,
    needs: Mapping[str, frozenset[str]],
    width: Callable[[Step], int],
) -> dict[str, Step]:
    """Return, by their targets, the steps to write inside the one that reads them.

    Layers and random functions stay in their order, so that a seed gives the same draws. A value
    that `needs` optional inputs is only moved to a step that needs the same.
    """
    steps = [*steps, Step((), COPY, (result,))]
    uses = Counter(names_read(*(value for step in steps for value in step.operands)))
    writes = any(step.function in _WRITING for step in steps)
    chosen: dict[str, Step] = {}
    movable: dict[str, tuple[Step, int]] = {}
    ordered: list[Step] = []  # the statements so far whose order matters
    for step in steps:
        own_needs = frozenset() if step is steps[-1] else needs_of(step, needs)
        size, is_ordered = width(step), writes or _is_ordered(step)
        for name in reversed([] if isinstance(step, Loop) else _always_read(step)):
            if name not in movable or needs[name] != own_needs:
                continue
            source, source_size = movable[name]
            has_order = any(each is source for each in ordered)
            grown = size + source_size - len(name)
            is_copy = step.function == COPY and step.args == (Name(name),)
            if (grown > _WIDEST and not is_copy) or (has_order and ordered[-1] is not source):
                continue
            if has_order:
                ordered.pop()
            chosen[name], size, is_ordered = source, grown, is_ordered or has_order
        if is_ordered:
            ordered.append(step)
        is_single = isinstance(step.target, str) and uses[step.target] == 1
        if is_single and step.function != COPY and not isinstance(step, Loop):
            movable[str(step.target)] = step, size
    return chosen


def _is_ordered(step: Step) -> bool:
    return step.variant is not None or step.function in (*_RANDOM, *_WRITING)


def _always_read(step: Step) -> list[str]:
    """The names that the step takes whole and in any mode, in the order of their evaluation."""
    found: list[str] = []
    for operand in step.operands:
        inner = [*parts(operand)]
        if not any(isinstance(part, (ByMode, Formula)) for part in inner):
            found += [part.name for part in inner if isinstance(part, Name)]
    return found
