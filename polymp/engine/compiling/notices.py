"""Telling the user that something is not compiled: by an error, or by one warning."""

from __future__ import annotations

import warnings

from polymp.errors import SetupError
from polymp.interfaces.compiler import NotCompilable


class Notices:
    """Gives each reason once, however many layers it applies to.

    While it `is_strict`, a refusal is an error. That ends with the first step, since a run that
    is under way should not be lost to something that only slows it down.
    """

    def __init__(self, is_strict: bool) -> None:
        self.is_strict = is_strict
        self._reasons: set[str] = set()

    def refuse(self, name: str, refusal: NotCompilable) -> None:
        problem = f"{name or 'The model'} cannot be compiled: {refusal}."
        if self.is_strict:
            advice = 'Name other layers in compile=, or let compile="auto" run this one eagerly.'
            raise SetupError(f"{problem} {advice}") from refusal.__cause__
        self.warn_once(str(refusal), f"{problem} It runs eagerly, as does any layer like it.")

    def warn_once(self, reason: str, message: str) -> None:
        if reason not in self._reasons:
            self._reasons.add(reason)
            warnings.warn(message, stacklevel=1)
