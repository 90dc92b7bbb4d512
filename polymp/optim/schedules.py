"""Learning-rate schedules. Each gives a factor on the rate for a number of updates."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal

import numpy as np

from polymp.errors import SetupError, check_choice, check_integer, check_number
from polymp.registry import backend

_SETTINGS = {
    "constant": (),
    "linear": ("total_steps", "final_factor"),
    "cosine": ("total_steps", "final_factor"),
    "step": ("step_size", "gamma"),
}


@dataclass(frozen=True)
class Schedule:
    """A learning-rate schedule: a factor on the optimizer's rate that changes with each update.

    A step that is skipped, as after an overflow, does not advance the schedule.

    Args:
        kind: What follows the warm-up. "constant" stays at 1, "linear" and "cosine" fall from 1 to
            `final_factor`, and "step" multiplies by `gamma` every `step_size` updates.
        warmup_steps: The length of a linear warm-up. Its update `k`, counted from 1, has the factor
            `k / warmup_steps`, and the update that follows it has the factor 1.
        total_steps: For "linear" and "cosine", the number of updates, warm-up included, after which
            the factor reaches `final_factor` and stays there. It must exceed `warmup_steps`.
        final_factor: For "linear" and "cosine", the last factor, from 0 to 1.
        step_size: For "step", the number of updates between two decays.
        gamma: For "step", the factor of each decay, above 0 and at most 1.

    Raises:
        SetupError: A setting is out of range, or is given to a kind that does not use it.

    Example:
        >>> schedule = polymp.Schedule("linear", warmup_steps=2, total_steps=6)
        >>> [schedule.factor(updates) for updates in range(8)]
        [0.5, 1.0, 1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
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
        """Return the factor on the learning rate for the update after `updates` earlier ones."""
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


def checked(schedule: Any) -> Schedule | Callable[[int], float]:
    """Return a trainer's `schedule`, once it is known to be a `Schedule` or such a function."""
    if schedule is None or isinstance(schedule, Schedule):
        return schedule or Schedule()
    try:
        inspect.signature(schedule).bind(0)
    except ValueError:  # a built-in function need not have a signature
        pass
    except TypeError:
        raise SetupError(
            f"schedule is a {type(schedule).__name__}; it must be a polymp.Schedule, or a function "
            "from the number of updates to a factor. A framework's own scheduler is not passed: "
            "give its optimizer as optimizer=, and step the scheduler after each trainer.step."
        ) from None
    function: Callable[[int], float] = schedule
    return function


def factor_of(schedule: Schedule | Callable[[int], float], updates: int) -> float:
    """The schedule's factor on the rate, for the update after `updates` earlier ones."""
    if isinstance(schedule, Schedule):
        return schedule.factor(updates)
    factor: Any = schedule(updates)
    is_array = isinstance(factor, np.ndarray) or backend().tensors.is_tensor(factor)
    if is_array and math.prod(factor.shape) == 1:
        factor = factor.item()
    check_number(f"schedule({updates})", factor)
    return float(factor)
