"""Choosing parameters by name, to give them a learning rate or a weight decay of their own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from polymp.errors import SetupError, check_number
from polymp.native import selecting, walking
from polymp.support import listing
from polymp.weights.entries import without_wrappers


@dataclass(frozen=True)
class ParameterGroup:
    """A learning rate or a weight decay for some parameters, for an optimizer's `groups`.

    A parameter takes each setting from the first group that matches it and has that setting, and
    otherwise from the optimizer. A tied parameter matches by any of its names.

    Args:
        pattern: A shell-style pattern, or several, for a parameter's whole name or its end after a
            dot. The trainer refuses one that matches nothing.
        lr: The rate, in place of the optimizer's. The trainer's schedule multiplies it.
        weight_decay: The decay, in place of the optimizer's.

    Raises:
        SetupError: A pattern is no string, or a number is out of range.

    Example:
        >>> slower = polymp.ParameterGroup("encoder.*", lr=1e-4)
        >>> polymp.AdamW(1e-3, groups=[slower]).groups[0].lr
        0.0001
    """

    pattern: str | Sequence[str]
    _: KW_ONLY
    lr: float | None = None
    weight_decay: float | None = None

    def __post_init__(self) -> None:
        is_listed = isinstance(self.pattern, Sequence) and len(self.pattern) > 0
        if not is_listed or not all(isinstance(each, str) for each in self.pattern):
            raise SetupError(
                "A group's pattern must be a pattern for parameters' names, such as "
                f'"encoder.*", or a list of them. It is {self.pattern!r:.60}.'
            )
        for setting in ("lr", "weight_decay"):
            if (value := getattr(self, setting)) is not None:
                check_number(setting, value)


def checked_groups(groups: object) -> tuple[ParameterGroup, ...]:
    """Return an optimizer's `groups` as a tuple, which later changes to a list cannot reach."""
    listed = tuple(groups) if isinstance(groups, (list, tuple)) else (groups,)
    for group in listed:
        if not isinstance(group, ParameterGroup):
            kind = type(group).__name__
            raise SetupError(f"groups holds a {kind}; it must be a list of polymp.ParameterGroup.")
    return listed


def values_by_parameter(
    parameters: Sequence[walking.Slot], groups: Sequence[ParameterGroup]
) -> dict[int, dict[str, float]]:
    """The settings that the groups give to each parameter that they match, by its `id`."""
    found: dict[int, dict[str, float]] = {}
    for group in groups:
        members = chosen(parameters, group.pattern, "groups")
        for setting in ("lr", "weight_decay"):
            if (value := getattr(group, setting)) is None:
                continue
            unset = [key for key in members if setting not in found.setdefault(key, {})]
            if not unset:
                raise SetupError(
                    f"groups: {group.pattern!r} has no effect, since earlier groups set {setting} "
                    "for all its parameters. Put the narrower pattern first."
                )
            for key in unset:
                found[key][setting] = value
    return found


def chosen(
    parameters: Sequence[walking.Slot], choices: str | type | Sequence[str | type], setting: str
) -> set[int]:
    """The `id` of each parameter that a name pattern or a layer's class selects."""
    selected: set[int] = set()
    for choice in [choices] if isinstance(choices, (str, type)) else choices:
        found = {id(slot.tensor) for slot in parameters if _is_chosen(slot, choice)}
        if not found:
            known = listing.abridged([slot.name for slot in parameters])
            raise SetupError(f"{setting}: {choice!r} matches no parameter. The model has: {known}")
        selected |= found
    return selected


def _is_chosen(slot: walking.Slot, choice: str | type) -> bool:
    if not isinstance(choice, str):
        return isinstance(slot.owner, choice)
    return any(selecting.matches(name, choice) for name in (slot.name, without_wrappers(slot.name)))
