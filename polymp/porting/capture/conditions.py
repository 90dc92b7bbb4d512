"""The sizes for which a capture holds, as fixed sizes, bounds and other conditions."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from types import SimpleNamespace

from polymp.porting.capture.example import Inputs
from polymp.porting.capture.graph import TracedCall
from polymp.porting.interpreter import getter
from polymp.porting.program import Formula, Input, Size, parts

_UNLIMITED = 2**30


def limits(traces: Sequence[TracedCall], inputs: Inputs) -> tuple[dict[str, Input], list[Formula]]:
    """Return the inputs with the sizes that are fixed, and the conditions on the other sizes."""
    ranges = {
        Size(name, dim): range(1, _UNLIMITED) if size else range(1)
        for name, x in inputs.items()
        for dim, size in enumerate(x.shape)
    }
    for name, variable in (each for trace in traces for each in trace.root.arguments):
        for dim, fixed in enumerate(variable.shape):
            if isinstance(fixed, int):
                ranges[Size(name, dim)] = range(fixed, fixed + 1)
    conditions = []
    for condition in dict.fromkeys(each for trace in traces for each in trace.conditions):
        sizes = [part for part in parts(condition) if isinstance(part, Size)]
        if len(sizes) == 1 and _holds_on_a_range(condition):
            example = inputs[sizes[0].name].shape[sizes[0].dim]
            ranges[sizes[0]] = _narrowed(ranges[sizes[0]], condition, sizes[0], example)
        else:
            conditions.append(condition)
    bounds = []
    for size, allowed in ranges.items():
        if len(allowed) > 1 and allowed.start > 1:
            bounds.append(Formula(">=", size, allowed.start))
        if len(allowed) > 1 and allowed.stop < _UNLIMITED:
            bounds.append(Formula("<=", size, allowed.stop - 1))
    described = {}
    for name, variable in traces[0].root.arguments:
        allowed_sizes = [ranges[Size(name, dim)] for dim in range(variable.ndim)]
        shape = tuple(each.start if len(each) == 1 else None for each in allowed_sizes)
        described[name] = Input(variable.dtype, shape)
    return described, bounds + conditions


def _holds_on_a_range(condition: Formula) -> bool:
    """A comparison that reads one size once is true on a range, unless it takes a remainder."""
    operators = [part.operator for part in parts(condition) if isinstance(part, Formula)]
    is_comparison = operators[0] in ("==", "<", "<=", ">", ">=")
    return is_comparison and set(operators[1:]) <= {"+", "-", "*", "//", "/", "int", "min", "max"}


def _narrowed(allowed: range, condition: Formula, size: Size, example: int) -> range:
    evaluate = getter(condition)

    def holds(value: int) -> bool:
        try:
            return bool(evaluate({size.name: SimpleNamespace(shape={size.dim: value})}))
        except ZeroDivisionError:
            return False

    below, above = range(allowed.start, example), range(example + 1, allowed.stop)
    start = below.start + bisect.bisect_left(below, True, key=holds)
    return range(start, above.start + bisect.bisect_left(above, True, key=lambda n: not holds(n)))
