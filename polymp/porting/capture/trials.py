"""Finding by trial what a trace does not record: the other sizes that work."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from polymp.interfaces.types import Module
from polymp.porting.capture.comparing import OUTPUT_TOLERANCE, value_gaps
from polymp.porting.capture.example import Inputs, resized
from polymp.porting.capture.observing import OriginalFails, observe, observe_original
from polymp.porting.capture.tracer import Tracer
from polymp.porting.interpreter import NotCovered, getter
from polymp.porting.program import Formula, Signature, Size

_TRIED_SIZES = 4
_Dims = list[tuple[str, int]]


def variable_dims(tracer: Tracer, inputs: Inputs) -> set[tuple[str, int]]:
    """Return the dimensions at whose other sizes the original runs, for a tracer that must know."""
    found: set[tuple[str, int]] = set()
    every = [(name, dim) for name, x in inputs.items() for dim in range(x.ndim) if x.shape[dim] > 1]
    for size, dims in _by_size(inputs, every).items():
        # Equal sizes may have to change together, or be equal by chance, as three rows and colours.
        for chosen in dict.fromkeys(map(tuple, [dims, *_by_axis(dims), *([d] for d in dims)])):
            others = itertools.islice(other_sizes(size), _TRIED_SIZES)
            trials = (resized(inputs, dict.fromkeys(chosen, other)) for other in others)
            if not found.issuperset(chosen) and any(_runs(tracer, x, False) for x in trials):
                found.update(chosen)
    return found


@dataclass
class Trials:
    """`signature` starts as the trace found it, and ends as the trials allow."""

    tracer: Tracer
    port: Module
    signature: Signature
    has_inner_conditions: bool

    def second_size(self, inputs: Inputs) -> Inputs | None:
        """Change every free size that can be changed. One that cannot becomes fixed."""
        current = inputs
        for size, dims in self._free_dims(inputs).items():
            others = (resized(current, dict.fromkeys(dims, other)) for other in other_sizes(size))
            allowed = list(itertools.islice(filter(self.allows, others), _TRIED_SIZES))
            if (working := next(filter(self._is_covered, allowed), None)) is not None:
                current = working
            elif allowed:
                self._fix(dims, size)
        return None if current is inputs else current

    def try_smallest_sizes(self, inputs: Inputs) -> None:
        """Try one row. A tracer that `assumes_no_ones` needs that trial for every free size.

        It records no branch on a size of 1, and excludes more than it must for n - 1.
        """
        for condition in self.signature.conditions:
            match condition:
                case Formula(">=", Size(name, dim), 2 | 3 | 4 as bound):
                    self._lower_bound(inputs, name, dim, int(bound))
        for dims in self._free_dims(inputs).values():
            by_axis = _by_axis(dims)
            choices = by_axis + [dims] * (len(by_axis) > 1)
            rows = [each for each in by_axis if each[0][1] == 0]
            for chosen in choices if self.tracer.assumes_no_ones else rows:
                trial = resized(inputs, dict.fromkeys(chosen, 1))
                if self.allows(trial) and self.agree(trial, trial) is False:
                    added = [Formula(">=", Size(*dim), 2) for dim in chosen]
                    conditions = (*self.signature.conditions, *added)
                    self.signature = replace(self.signature, conditions=conditions)

    def allows(self, inputs: Inputs) -> bool:
        fits = all(
            size in (None, actual)
            for name, each in self.signature.inputs.items()
            for size, actual in zip(each.shape, inputs[name].shape, strict=True)
        )
        try:
            return fits and all(getter(each)(dict(inputs)) for each in self.signature.conditions)
        except ZeroDivisionError:
            return False

    def _lower_bound(self, inputs: Inputs, name: str, dim: int, bound: int) -> None:
        equal = self._free_dims(inputs).get(inputs[name].shape[dim], [])
        dims, lowest = [each for each in equal if each[1] == dim], bound
        while lowest > 1:
            trial = resized(inputs, dict.fromkeys(dims, lowest - 1))
            if not dims or not self.agree(trial, trial):
                break
            lowest -= 1
        old, new = (Formula(">=", Size(name, dim), each) for each in (bound, lowest))
        conditions = [each for each in self.signature.conditions if each != old] + [new] * (
            lowest > 1
        )
        self.signature = replace(self.signature, conditions=tuple(conditions))

    def _free_dims(self, inputs: Inputs) -> dict[int, list[tuple[str, int]]]:
        """Group the free dimensions by size. Equal ones change together, in case they must."""
        shapes = ((name, each.shape) for name, each in self.signature.inputs.items())
        free = ((name, dim) for name, shape in shapes for dim, n in enumerate(shape) if n is None)
        return _by_size(inputs, free)

    def _fix(self, dims: list[tuple[str, int]], size: int) -> None:
        inputs = dict(self.signature.inputs)
        for name, dim in dims:
            shape = inputs[name].shape
            inputs[name] = replace(inputs[name], shape=(*shape[:dim], size, *shape[dim + 1 :]))
        self.signature = replace(self.signature, inputs=inputs)

    def _is_covered(self, inputs: Inputs) -> bool:
        for training in self.tracer.example.modes:
            if not _runs(self.tracer, inputs, training):
                return False
            try:
                if self.has_inner_conditions:
                    observe(self.tracer, self.port, inputs, training)
            except Exception as error:  # any other failure is the verification's to report
                return not isinstance(error, NotCovered)
        return True

    def agree(self, for_original: Inputs, for_port: Inputs) -> bool | None:
        """Whether the outputs agree in each mode in which the original runs, or None if in none."""
        verdict = None
        for training in self.tracer.example.modes:
            try:
                if not any(
                    self._are_close(for_original, for_port, training, x) for x in (False, True)
                ):
                    return False
            except OriginalFails:
                continue
            verdict = True
        return verdict

    def _are_close(self, given: Inputs, for_port: Inputs, training: bool, in_float64: bool) -> bool:
        try:
            expected = observe_original(self.tracer, given, training, "outputs", in_float64).outputs
            found = observe(
                self.tracer, self.port, for_port, training, "outputs", in_float64
            ).outputs
        except Exception as error:  # a size or an input that the capture does not cover after all
            if isinstance(error, OriginalFails) and not in_float64:
                raise
            return False
        gap = max(value_gaps(found, expected).values(), default=0)
        return len(found) == len(expected) and gap <= OUTPUT_TOLERANCE


def _runs(tracer: Tracer, inputs: Inputs, training: bool) -> bool:
    try:
        observe_original(tracer, inputs, training)
    except OriginalFails:
        return False
    return True


def _by_size(inputs: Inputs, dims: Iterable[tuple[str, int]]) -> dict[int, _Dims]:
    groups: dict[int, _Dims] = {}
    for name, dim in dims:
        groups.setdefault(inputs[name].shape[dim], []).append((name, dim))
    return groups


def _by_axis(dims: _Dims) -> list[_Dims]:
    return [[each for each in dims if each[1] == axis] for axis in sorted({d for _, d in dims})]


def other_sizes(size: int) -> Iterator[int]:
    """Try far sizes before near ones, and larger and smaller ones in turn."""
    middle = size + (size + 1) // 2
    # Networks with strides often need a multiple of the example's size.
    larger = dict.fromkeys([middle, 2 * size, *range(middle, 2 * size), *range(size + 1, middle)])
    for pair in itertools.zip_longest(larger, range(size - 1, 1, -1)):
        yield from filter(None, pair)
