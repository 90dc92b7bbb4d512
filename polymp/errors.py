"""The errors that polymp raises, and the checks of arguments that raise them."""

from __future__ import annotations

import difflib
import importlib
import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any


class PolympError(Exception):
    """The base class of every error that polymp raises on purpose.

    A command prints such an error as one message without a traceback. It exits with code 2 for a
    `SetupError`, and with code 1 for any other.
    """

    def __str__(self) -> str:
        # Messages quote names from other people's files, which must not control a terminal.
        return "\n".join(map(printable, super().__str__().split("\n")))


class SetupError(PolympError, ValueError):
    """Raised for wrong input, or for a setting that cannot take effect.

    It is also a `ValueError`.

    Example:
        >>> try:
        ...     polymp.init(seed=-1)
        ... except polymp.SetupError as error:
        ...     print(error)
        seed is -1; it must be an integer of at least 0.
    """


class UnsupportedError(SetupError):
    """Raised for a feature that the backend's capability table declares as unsupported."""

    def __init__(self, message: str, feature: str | None = None) -> None:
        super().__init__(message)
        self.feature = feature


class CollectiveError(PolympError, RuntimeError):
    """Raised when a collective fails because another rank has ended, is late or is in another call.

    It is also a `RuntimeError`. The ranks are then out of step, so end the run and resume it from a
    checkpoint. `polymp.init(timeout=)` sets how late a rank may be.
    """


class CheckpointError(PolympError, OSError):
    """Raised when a checkpoint cannot be saved, as on a full disk.

    It is also an `OSError`. Earlier checkpoints stay intact, and training can go on.
    """


class NonFiniteError(PolympError, FloatingPointError):
    """Raised when the loss or its gradients stay infinite or NaN, although steps are skipped.

    It is also a `FloatingPointError`.
    """


def printable(text: str) -> str:
    r"""Write each character that has no glyph as its Python escape, such as `\x1b` or `\r`.

    Names come from other people's files. Unescaped, one could move a terminal's cursor, forge a
    line of a report, or make XML invalid. Escaping twice changes nothing more.
    """
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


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
    """Refuse a number outside an interval, whose brackets `bounds` gives, as in "[)"."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        above = number >= low if bounds[0] == "[" else number > low
        below = number <= high if bounds[1] == "]" else number < high
        if above and below:
            return
    interval = f"{bounds[0]}{low:g}, {high:g}{bounds[1]}"
    raise SetupError(f"{setting} is {value!r}; it must be a number in {interval}.")


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or raise an error that names the pip extra that has it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        hint = f'In polymp\'s folder, run: pip install ".[{extra}]"'
        raise SetupError(f"This needs {module}. {hint}") from error
