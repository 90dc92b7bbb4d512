"""The sizes for which a capture holds.

Export records every comparison of sizes that it made. Most only chose a memory layout, which a
program does not have. The others are the model's own branches, and what its operators demand.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import sympy

from polymp.errors import SetupError
from polymp.porting.interpreter import getter
from polymp.porting.program import Formula, Input, Size, parts
from polymp_torch.capture.example import Inputs
from polymp_torch.capture.private import Guard
from polymp_torch.capture.refusals import is_library
from polymp_torch.capture.sizes import Sizes, Unavailable
from polymp_torch.capture.tracing import TracedCall

_ON_LAYOUT = ("_prims_common", "reshape_view_helper", "contiguous", "stride", "channels_last")
_UNLIMITED = 2**30


def limits(traces: Sequence[TracedCall], inputs: Inputs) -> tuple[dict[str, Input], list[Formula]]:
    """Return the inputs with the sizes that are fixed, and the conditions on the other sizes."""
    ranges = {
        Size(name, dim): range(1, _UNLIMITED) if size else range(1)
        for name, x in inputs.items()
        for dim, size in enumerate(x.shape)
    }
    conditions = []
    for condition in dict.fromkeys(each for trace in traces for each in _conditions(trace)):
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


def _conditions(trace: TracedCall) -> Iterator[Formula]:
    shapes = [(name, variable.shape) for name, variable in trace.root.arguments]
    sizes = Sizes(shapes)
    try:
        for name, shape in shapes:
            for dim, size in enumerate(shape):
                if (value := sizes.value(sympy.sympify(size))) != Size(name, dim):
                    yield Formula("==", Size(name, dim), value)
                elif not size.is_Symbol and (step := size.as_coeff_Mul()[0]) > 1:
                    yield Formula("==", Formula("%", value, int(step)), 0)
        for guard in trace.guards:
            for condition in sympy.And.make_args(guard.condition):
                if _matters(guard, condition) and isinstance(v := sizes.value(condition), Formula):
                    yield v
    except Unavailable as error:
        raise SetupError(
            f"The model cannot be ported: it branches on a size that it computes with {error}, "
            "which a port cannot. Compute it with +, -, *, //, %, min and max."
        ) from None


def _matters(guard: Guard, condition: sympy.Basic) -> bool:
    # Export may have used an equality to replace one size by another anywhere in the graph.
    if not is_library(guard.file) or isinstance(condition, sympy.Eq):
        return True
    is_on_layout = any(word in f"{guard.file} {guard.function}" for word in _ON_LAYOUT)
    return not is_on_layout and not isinstance(condition, sympy.Ne)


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
