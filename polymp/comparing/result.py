"""What a comparison of two traces found. The reports and the page are made from this alone."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from polymp.comparing.trace import Trace

Phase: TypeAlias = Literal[
    "data", "initial weights", "forward", "backward", "optimizer", "evaluation"
]
Basis: TypeAlias = Literal["name", "--rename", "values", "order", "weights"]
"""Why two things were paired. "weights" is for layers that contain the same paired weights."""


def shown(module: str) -> str:
    """Return what reports call a module. The model itself has the empty name."""
    return module or "(model)"


def contrast(runs: tuple[str, str], first: object, second: object) -> str:
    """Say "1e-05 in torch and 1e-06 in paddle"."""
    texts = [f"{each:.4g}" if isinstance(each, float) else each for each in (first, second)]
    return f"{texts[0]} in {runs[0]} and {texts[1]} in {runs[1]}"


@dataclass(frozen=True)
class Check:
    """The measured difference between two runs in one tensor of one step, and its tolerance."""

    step: int
    phase: Phase
    modules: tuple[str | None, str | None]
    """The layer's name in the reference and in the other run; None for a run that lacks it."""
    tensor: str
    error: float
    """The relative error in the Euclidean norm, or infinity if the two cannot be compared."""
    tolerance: float
    replayed: bool = False

    @property
    def module(self) -> str:
        """The layer's name in the reference, or else in the other run."""
        return next(name for name in self.modules if name is not None)

    @property
    def failed(self) -> bool:
        return not self.error <= self.tolerance

    @property
    def severity(self) -> float:
        return math.inf if math.isnan(self.error) else self.error / self.tolerance

    def place(self, runs: tuple[str, str] = ("reference", "other")) -> str:
        """Name the layer: once if both runs call it the same, and otherwise for each of `runs`."""
        if self.modules[0] == self.modules[1]:
            return shown(self.module)
        sides = zip(self.modules, runs, strict=True)
        return " / ".join(f"{shown(name)} ({run})" for name, run in sides if name is not None)

    def describe(self, runs: tuple[str, str] = ("reference", "other")) -> str:
        label = " (from an eager replay)" if self.replayed else ""
        return (
            f"step {self.step}, {self.phase}, module {self.place(runs)}, "
            f"{self.tensor}{label}: error {self.error:.2e}, tolerance {self.tolerance:.2e}"
        )

    def __str__(self) -> str:
        return self.describe()


@dataclass(frozen=True)
class LayerPair:
    """A layer of the reference, and its partner in the other run.

    A layer is in several pairs if it does the work of several, as packed attention does.
    """

    modules: tuple[str, str]
    types: tuple[str, str]
    """The layers' class names, which are empty in a trace of format 1."""
    basis: Basis


@dataclass(frozen=True)
class Leftover:
    """A layer or a tensor that has no partner, and is therefore not compared."""

    run: str
    """The name of the trace that has it."""
    name: str
    what: str
    """Such as "ReLU", "parameter [4, 8]" or "ignored"."""


@dataclass
class Comparison:
    """All checks of one trace against a reference, in the order of computation."""

    reference: Trace
    other: Trace
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    pairs: list[LayerPair] = field(default_factory=list)
    """In the order in which the reference's layers finish."""
    leftovers: list[Leftover] = field(default_factory=list)
    questions: list[str] = field(default_factory=list)
    """Where the pairing is ambiguous, and the flags that would settle it."""
    omissions: list[str] = field(default_factory=list)
    """What was not compared."""
    cause: str = ""
    """The likely cause of the first difference, as sentences, if the numbers show one."""

    @property
    def runs(self) -> tuple[str, str]:
        return self.reference.name, self.other.name

    @property
    def title(self) -> str:
        return f"{self.other.name} against {self.reference.name}"

    @property
    def first_difference(self) -> Check | None:
        return next((check for check in self.checks if check.failed), None)

    @property
    def finding(self) -> str:
        """The verdict without the cause."""
        if first := self.first_difference:
            return f"First difference: {first.describe(self.runs)} ({self.title})"
        steps = sum(record.step > 0 for record in self.other.records)
        found = f"No difference: {len(self.checks)} checks over {steps} steps ({self.title})"
        return f"{found}. Not compared: {'; '.join(self.omissions)}." if self.omissions else found

    @property
    def verdict(self) -> str:
        return f"{self.finding}. Likely cause: {self.cause}" if self.cause else self.finding

    def worst_by_pair(self) -> dict[LayerPair, dict[Phase, Check]]:
        """Return each pair's check that is nearest to its tolerance, or furthest past it, by phase.

        After the first difference, only the rest of its phase and step counts.
        """
        first, is_after = self.first_difference, False
        worst: dict[object, dict[Phase, Check]] = defaultdict(dict)
        for check in self.checks:
            if first and is_after and (check.step, check.phase) != (first.step, first.phase):
                break
            is_after |= check is first
            known = worst[check.modules].get(check.phase)
            if known is None or (known is not first and check.severity > known.severity):
                worst[check.modules][check.phase] = check
        return {pair: worst[pair.modules] for pair in self.pairs}
