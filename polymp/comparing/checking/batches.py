"""Checking that two runs trained on the same batches."""

from __future__ import annotations

import hashlib
import math

from polymp.comparing.result import Check
from polymp.comparing.tolerances import EXACT
from polymp.comparing.trace import Record

_NO_ROWS = hashlib.sha256().hexdigest()[:16]


class BatchChecker:
    """Compares the batches' hashes, and in a detailed step their arrays if the hashes differ."""

    def __init__(self, layouts_differ: bool) -> None:
        self._layouts_differ = layouts_differ
        self._hashes_mislead = False
        self.is_one_sided = False
        """Whether only one of the runs passed its batch to `recording.step`."""

    def check(self, expected: Record, actual: Record) -> Check | None:
        reordered = expected.rows == actual.rows
        if expected.data == actual.data or (reordered and self._layouts_differ):
            error = 0.0
        elif _NO_ROWS in (expected.data, actual.data):
            self.is_one_sided = True
            return None
        elif expected.items and actual.items and not self._layouts_differ:
            error = _worst_error(expected, actual)
            self._hashes_mislead |= error <= EXACT
        elif self._hashes_mislead:
            return None
        else:
            error = math.inf
        what = "the batch's rows in another order" if reordered and error else "batch"
        return Check(expected.step, "data", ("", ""), what, error, EXACT)


def _worst_error(expected: Record, actual: Record) -> float:
    """The arrays may come in any order, and floats that a framework made differ in the last bit."""
    first, second = (
        [item.sketch for item in record.items if item.kind == "data"]
        for record in (expected, actual)
    )
    if len(first) != len(second):
        return math.inf
    return max(
        (
            min(array.error(other) for other in theirs)
            for ours, theirs in ((first, second), (second, first))
            for array in ours
        ),
        default=math.inf,
    )
