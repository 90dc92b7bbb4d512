"""Finding the loops that a capture has unrolled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from polymp.porting.program import Body, Name, Step, Value, names_assigned, names_read

COPY = "="
"""The function of a step that gives a loop's variable its first value."""


@dataclass(frozen=True)
class Loop(Step):
    """Calls of the layers `start` to `stop` of the list at `function`.

    An argument that names one of its own targets is handed on from each call to the next.
    """

    start: int = 0
    stop: int | None = None


def with_loops(
    body: Body, length_of: Callable[[str], int | None], conditional: Collection[str]
) -> list[Step]:
    """Return the steps, with a `Loop` for each run of calls that go through a list of layers.

    `length_of` gives the length of the list at a path. Steps that assign one of the `conditional`
    names are left as they are.
    """
    uses = Counter(names_read(body.result, *(x for step in body.steps for x in step.operands)))
    steps, at = list(body.steps), 0
    result: list[Step] = []
    while at < len(steps):
        first = steps[at]
        path, _, key = first.function.rpartition(".")
        is_plain = first.variant is not None and not {*names_assigned(first.target)} & {
            *conditional
        }
        length = length_of(path) if is_plain else None
        run, handed = _run(steps[at:], path, uses) if length else ([first], {})
        if not handed or (len(run) == 1 and length != 1):
            result.append(first)
            at += 1
            continue
        names, stop = names_assigned(run[-1].target), int(key) + len(run)
        args: list[Value] = list(first.args)
        for position, leaf in handed.items():
            result.append(Step(names[leaf], COPY, (args[position],)))
            args[position] = Name(names[leaf])
        span = int(key), None if stop == length else stop
        result.append(Loop(run[-1].target, path, tuple(args), (), first.variant, *span))
        at += len(run)
    return result


def _run(steps: Sequence[Step], path: str, uses: Counter[str]) -> tuple[list[Step], dict[int, int]]:
    """Return the first steps that form a loop, and which result each changing argument takes."""
    run, handed = [steps[0]], None
    for index, step in enumerate(steps[1:], int(steps[0].function.rpartition(".")[2]) + 1):
        is_next = step.function == f"{path}.{index}".removeprefix(".")
        found = _handed_on(run[-1], step, uses) if is_next else None
        if not found or handed not in (None, found):
            break
        run, handed = [*run, step], found
    if len(run) == 1 and run[0].args and isinstance(run[0].target, str):
        return run, {0: 0}  # so that a list of one layer reads like a longer one
    return run, handed or {}


def _handed_on(before: Step, step: Step, uses: Counter[str]) -> dict[int, int] | None:
    """Map argument positions to results of `before`, or return None if the calls differ more."""
    names = names_assigned(before.target)
    if _pattern(before) != _pattern(step):
        return None
    handed = {}
    for position, (old, new) in enumerate(zip(before.args, step.args, strict=True)):
        if isinstance(new, Name) and new.name in names:
            handed[position] = names.index(new.name)
        elif repr(old) != repr(new):  # 1, 1.0 and True are equal
            return None
    # Each result is read once if it is handed on, and otherwise never.
    expected = [int(leaf in handed.values()) for leaf in range(len(names))]
    return handed if [uses[name] for name in names] == expected else None


def _pattern(step: Step) -> tuple[object, ...]:
    def nesting(target: object) -> object:
        return [*map(nesting, target)] if isinstance(target, tuple) else None

    return step.variant, len(step.args), nesting(step.target)
