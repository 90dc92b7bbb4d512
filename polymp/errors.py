"""The errors that polymp raises."""

from __future__ import annotations

import difflib
import importlib
import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any


class PolympError(Exception):
    """The base of every error that polymp raises on purpose."""


class SetupError(PolympError, ValueError):
    """Wrong input, or a setting that cannot take effect."""


class UnsupportedError(SetupError):
    """The backend cannot do what was asked.

    `feature` names the entry of the capability table that declares the gap, if one does.
    """

    def __init__(self, message: str, feature: str | None = None) -> None:
        super().__init__(message)
        self.feature = feature


class CollectiveError(PolympError, RuntimeError):
    """The ranks did not meet: one has ended, is too late, or is doing something else."""


class CheckpointError(PolympError, OSError):
    """A save failed, as on a full disk. Earlier checkpoints are whole, and training can go on."""


class NonFiniteError(PolympError, FloatingPointError):
    """The loss or its gradients stay infinite or NaN, and skipping steps does not help."""


def check_choice(setting: str, value: object, choices: Iterable[object]) -> None:
    """Refuse a value outside `choices`, and suggest the nearest one."""
    choices = list(choices)
    if value not in choices:
        names = [str(choice) for choice in choices]
        near = difflib.get_close_matches(str(value), names, n=1)
        hint = f" Did you mean {near[0]!r}?" if near and near[0] != str(value) else ""
        raise SetupError(f"{setting} is {value!r}; it must be one of {', '.join(names)}.{hint}")


def check_integer(setting: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise SetupError(f"{setting} is {value!r}; it must be an integer of at least {minimum}.")


def check_number(
    setting: str, value: object, low: float = 0, high: float = math.inf, *, bounds: str = "[)"
) -> None:
    """Refuse a value outside the interval; `bounds` says which of its ends are included."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        above = number >= low if bounds[0] == "[" else number > low
        below = number <= high if bounds[1] == "]" else number < high
        if above and below:
            return
    interval = f"{bounds[0]}{low:g}, {high:g}{bounds[1]}"
    raise SetupError(f"{setting} is {value!r}; it must be a number in {interval}.")


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        hint = f'In polymp\'s folder, run: pip install ".[{extra}]"'
        raise SetupError(f"This needs {module}. {hint}") from error
