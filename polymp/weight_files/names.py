"""Renaming the tensors of a file."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

from polymp.errors import SetupError
from polymp.weights.entries import COMPILED, without_wrappers

Renames: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]
"""Regular expressions with their replacements, applied in order, or a function. None drops."""

# What DataParallel, torch.compile and Paddle's DataParallel put before every name.
_WRAPPERS = ("module.", f"{COMPILED}.", "_layers.")


def wrapper_prefix(names: Collection[str]) -> str:
    """Return the prefix, such as "module.", that wrappers have put before all of the names."""
    for wrapper in _WRAPPERS:
        if names and all(name.startswith(wrapper) for name in names):
            return wrapper + wrapper_prefix([name.removeprefix(wrapper) for name in names])
    return ""


def renamed(
    names: Collection[str], rename: Renames | None, prefix: str = "", also: Collection[str] = ()
) -> dict[str, str]:
    """Strip `prefix` and apply `rename`, and return a map from the new names to the old ones.

    The names in `also` are renamed too, but give way where one of `names` gets the same new name.
    """
    current = {old: old.removeprefix(prefix) for old in (*names, *sorted(also))}
    if callable(rename):
        current = {old: new for old, name in current.items() if (new := rename(name)) is not None}
    for pattern, replacement in rename.items() if isinstance(rename, Mapping) else ():
        try:
            matched = [old for old, name in current.items() if re.search(pattern, name)]
            for old in matched:
                if replacement is None:
                    del current[old]
                else:
                    current[old] = re.sub(pattern, replacement, current[old])
        except re.error as error:
            raise SetupError(f"The rename rule {pattern!r} is malformed: {error}.") from error
        if not matched and COMPILED not in pattern:  # which is dropped without a rule
            raise SetupError(f"The rename rule {pattern!r} matches none of the names.")
    by_new: dict[str, str] = {}
    for old, name in current.items():
        new = without_wrappers(name)
        if by_new.setdefault(new, old) != old and old not in also:
            raise SetupError(f"Renaming gives both {by_new[new]} and {old} the name {new}.")
    return by_new
