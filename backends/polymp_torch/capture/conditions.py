"""The sizes for which a capture holds.

Export records every comparison of sizes that it made. Most only chose a memory layout, which a
program does not have. The others are the model's own branches, and what its operators demand.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import sympy

from polymp.errors import SetupError
from polymp.porting.capture.graph import Call, Unavailable
from polymp.porting.capture.refusals import is_library
from polymp.porting.program import Formula, Size
from polymp_torch.capture.formulas import Sizes
from polymp_torch.capture.private import Guard

_ON_LAYOUT = ("_prims_common", "reshape_view_helper", "contiguous", "stride", "channels_last")


def conditions_of(root: Call, guards: Iterable[Guard]) -> Iterator[Formula]:
    shapes = [(name, variable.shape) for name, variable in root.arguments]
    sizes = Sizes(shapes)
    try:
        for name, shape in shapes:
            for dim, size in enumerate(shape):
                if (value := sizes.value(sympy.sympify(size))) != Size(name, dim):
                    yield Formula("==", Size(name, dim), value)
                elif not size.is_Symbol and (step := size.as_coeff_Mul()[0]) > 1:
                    yield Formula("==", Formula("%", value, int(step)), 0)
        for guard in guards:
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
