"""Learning-rate schedules. They are data, so that a graph can compile them."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, fields
from typing import Literal

from polymp.errors import SetupError, check_choice, check_integer, check_number

_SETTINGS = {
    "constant": (),
    "linear": ("total_steps", "final_factor"),
    "cosine": ("total_steps", "final_factor"),
    "step": ("step_size", "gamma"),
}


@dataclass(frozen=True)
class Schedule:
    """A factor on the optimizer's rate. Skipped steps do not advance it.

    Update `k` of the warm-up has the factor `k / warmup_steps`, and the next one has 1. From
    there "linear" and "cosine" fall to `final_factor`, which they reach after `total_steps`
    updates and keep; "step" multiplies by `gamma` every `step_size` updates.
    """

    kind: Literal["constant", "linear", "cosine", "step"] = "constant"
    _: KW_ONLY
    warmup_steps: int = 0
    total_steps: int = 0
    final_factor: float = 0.0
    step_size: int = 0
    gamma: float = 0.1

    def __post_init__(self) -> None:
        check_choice("The schedule", self.kind, _SETTINGS)
        check_integer("warmup_steps", self.warmup_steps, 0)
        used = ("kind", "warmup_steps", *_SETTINGS[self.kind])
        for field in fields(self):
            if field.name not in used and getattr(self, field.name) != field.default:
                raise SetupError(f"A {self.kind} schedule does not use {field.name}.")
        if "total_steps" in used:
            check_integer("total_steps", self.total_steps, self.warmup_steps + 1)
            check_number("final_factor", self.final_factor, 0, 1, bounds="[]")
        if "step_size" in used:
            check_integer("step_size", self.step_size)
            check_number("gamma", self.gamma, 0, 1, bounds="(]")

    def factor(self, updates: int) -> float:
        """The factor for the update that follows `updates` earlier ones."""
        if updates < self.warmup_steps:
            return (updates + 1) / self.warmup_steps
        since = updates - self.warmup_steps
        if self.kind == "constant":
            return 1.0
        if self.kind == "step":
            return self.gamma ** (since // self.step_size)
        progress = min(since / (self.total_steps - self.warmup_steps), 1)
        left = 1 - progress if self.kind == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.final_factor + (1 - self.final_factor) * left
