"""Finding by trial what export does not record: other sizes that work, and optional inputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from polymp.porting.interpreter import getter
from polymp.porting.program import Formula, Input, Signature, Size
from polymp_torch.capture.comparing import OUTPUT_TOLERANCE, value_gaps
from polymp_torch.capture.example import Example, Inputs, resized
from polymp_torch.capture.observing import observe
from polymp_torch.capture.verifying import MODES, OriginalFails, observe_original

_TRIED_SIZES = 4


@dataclass
class Trials:
    """`signature` starts as export found it, and ends as the trials allow."""

    port: torch.nn.Module
    example: Example
    signature: Signature

    def second_size(self, inputs: Inputs) -> Inputs | None:
        """Change every free size that can be changed. One that the original needs becomes fixed."""
        current = inputs
        for size, dims in self._free_dims(inputs).items():
            others = (resized(current, dict.fromkeys(dims, other)) for other in _other_sizes(size))
            allowed = list(itertools.islice(filter(self.allows, others), _TRIED_SIZES))
            if (working := next(filter(self._original_runs, allowed), None)) is not None:
                current = working
            elif allowed:
                self._fix(dims, size)
        return None if current is inputs else current

    def try_smallest_sizes(self, inputs: Inputs) -> None:
        """Export assumes that no free size is 1, nor any that follows from it, such as n - 1.

        It records no branch on the first, and excludes more than it must for the second.
        """
        for condition in self.signature.conditions:
            match condition:
                case Formula(">=", Size(name, dim), 2 | 3 | 4 as bound):
                    self._lower_bound(inputs, name, dim, int(bound))
        for dims in self._free_dims(inputs).values():
            by_axis = [[d for d in dims if d[1] == axis] for axis in sorted({d[1] for d in dims})]
            for chosen in by_axis + [dims] * (len(by_axis) > 1):
                trial = resized(inputs, dict.fromkeys(chosen, 1))
                if self.allows(trial) and self._agree(trial, trial) is False:
                    added = [Formula(">=", Size(*dim), 2) for dim in chosen]
                    conditions = (*self.signature.conditions, *added)
                    self.signature = replace(self.signature, conditions=conditions)

    def try_leaving_out(self, inputs: Inputs) -> None:
        """Make an input optional if the original does without it what the port can do too."""
        found = dict(self.signature.inputs)
        for name in self.example.may_be_none:
            if any(each.fill and each.fill[1] == name for each in found.values()):
                continue
            alike = (key for key, x in inputs.items() if x.shape == inputs[name].shape)
            like = [key for key in alike if key != name and not found[key].optional][:1]
            for fill in (None, *((value, key) for key in like for value in (1, 0))):
                optional = replace(found[name], optional=True, fill=fill)
                if self._agree_without(inputs, {name: optional}):
                    found[name] = optional
                    break
        chosen = {name: each for name, each in found.items() if each.optional}
        if len(chosen) < 2 or self._agree_without(inputs, chosen):
            self.signature = replace(self.signature, inputs=found)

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
            if not dims or not self._agree(trial, trial):
                break
            lowest -= 1
        old, new = (Formula(">=", Size(name, dim), each) for each in (bound, lowest))
        conditions = [each for each in self.signature.conditions if each != old] + [new] * (
            lowest > 1
        )
        self.signature = replace(self.signature, conditions=tuple(conditions))

    def _free_dims(self, inputs: Inputs) -> dict[int, list[tuple[str, int]]]:
        """Group the free dimensions by size. Equal ones change together, in case they must."""
        groups: dict[int, list[tuple[str, int]]] = {}
        for name, each in self.signature.inputs.items():
            for dim in (dim for dim, size in enumerate(each.shape) if size is None):
                groups.setdefault(inputs[name].shape[dim], []).append((name, dim))
        return groups

    def _fix(self, dims: list[tuple[str, int]], size: int) -> None:
        inputs = dict(self.signature.inputs)
        for name, dim in dims:
            shape = inputs[name].shape
            inputs[name] = replace(inputs[name], shape=(*shape[:dim], size, *shape[dim + 1 :]))
        self.signature = replace(self.signature, inputs=inputs)

    def _original_runs(self, inputs: Inputs) -> bool:
        try:
            observe_original(self.example, inputs, training=False)
            observe_original(self.example, inputs, training=True)
        except OriginalFails:
            return False
        return True

    def _agree_without(self, inputs: Inputs, absent: dict[str, Input]) -> bool:
        rest = {name: x for name, x in inputs.items() if name not in absent}
        filled = {
            n: torch.full_like(inputs[n], each.fill[0]) for n, each in absent.items() if each.fill
        }
        return bool(self._agree(rest, rest | filled))

    def _agree(self, for_original: Inputs, for_port: Inputs) -> bool | None:
        """Whether the outputs agree in each mode in which the original runs, or None if in none."""
        verdict = None
        for training in MODES:
            try:
                expected = observe_original(self.example, for_original, training).outputs
            except OriginalFails:
                continue
            try:
                found = observe(self.port, self.example, for_port, training).outputs
            except Exception:  # a size or an input that the capture does not cover after all
                return False
            gap = max(value_gaps(found, expected).values(), default=0)
            if len(found) != len(expected) or gap > OUTPUT_TOLERANCE:
                return False
            verdict = True
        return verdict


def _other_sizes(size: int) -> Iterator[int]:
    """Try far sizes before near ones, and larger and smaller ones in turn."""
    middle = size + (size + 1) // 2
    larger = (*range(middle, 2 * size + 1), *range(size + 1, middle))
    for pair in itertools.zip_longest(larger, range(size - 1, 1, -1)):
        yield from filter(None, pair)
