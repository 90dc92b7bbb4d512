"""What the user says about the pairing: `--rename` and `--ignore`."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

from polymp.comparing.result import shown
from polymp.comparing.trace import Trace
from polymp.errors import SetupError
from polymp.support.listing import abridged


@dataclass(frozen=True)
class Hints:
    """Names of layers or tensors, in which `*` stands for any text. A layer includes its parts."""

    renames: tuple[tuple[str, str], ...] = ()
    """The reference's name, and the other run's."""
    ignores: tuple[str, ...] = ()
    """Each may also be the end of a name, after a dot."""

    @staticmethod
    def parse(renames: Iterable[str] = (), ignores: Iterable[str] = ()) -> Hints:
        pairs = []
        for text in renames:
            first, _, second = (part.strip() for part in text.partition("="))
            if not (first and second) or first.count("*") != second.count("*"):
                raise SetupError(
                    f"--rename is {text!r}; it must be a name from each run, as in conv1=stem.0, "
                    "with as many * in one as in the other."
                )
            pairs.append((first, second))
        return Hints(tuple(pairs), tuple(ignores))

    def check(self, traces: Sequence[Trace]) -> None:
        """Refuse a hint that fits nothing, which is most likely misspelt."""
        reference, *others = map(names_in, traces)
        everything = sorted(reference.union(*others))
        for pattern in self.ignores:
            if not any(_is_ignored(name, pattern) for name in everything):
                raise _no_match(f"--ignore {pattern}", pattern, everything)
        for rename in self.renames:
            flag = "--rename " + "=".join(rename)
            for pattern in rename:
                if not _occurs(pattern, everything):
                    raise _no_match(flag, pattern, everything)
            alone = Hints((rename,))
            if not any(alone.between(reference, other).renames for other in others):
                raise SetupError(f"{flag} has two names of one run. Give one name from each.")

    def between(self, reference: Collection[str], other: Collection[str]) -> Hints:
        """Keep the renames that fit two runs with these names, each turned the right way round."""
        fitting = []
        for rename in self.renames:
            for first, second in rename, rename[::-1]:
                if _occurs(first, reference) and _occurs(second, other):
                    fitting.append((first, second))
                    break
        return Hints(tuple(fitting), self.ignores)

    def group(self, name: str, side: int) -> Hashable:
        """Return a label that a name shares only with those it may be paired with, or else None.

        `side` is 0 for the reference. Of several renames, the one that covers most of it counts.
        """
        found = [
            (match.end(), number, match.groups())
            for number, rename in enumerate(self.renames)
            if (match := _start_of(name, rename[side]))
        ]
        return max(found)[1:] if found else None

    def is_ignored(self, name: str) -> bool:
        return any(_is_ignored(name, pattern) for pattern in self.ignores)


def full_name(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def names_in(trace: Trace) -> set[str]:
    """Return the names of a trace's layers, weights and buffers."""
    names = {name for record in trace.records for name in record.layers}
    for item in (item for record in trace.records if record.step < 2 for item in record.items):
        is_stored = item.kind in ("weight", "buffer")
        names.add(full_name(item.module, item.name) if is_stored else item.module)
    return names


def _start_of(name: str, pattern: str) -> re.Match[str] | None:
    """Match a pattern against a name, or against that of a layer around it."""
    return re.match("(.+?)".join(map(re.escape, pattern.split("*"))) + r"(?=\.|\Z)", shown(name))


def _occurs(pattern: str, names: Iterable[str]) -> bool:
    return any(_start_of(name, pattern) for name in names)


def _is_ignored(name: str, pattern: str) -> bool:
    return bool(_start_of(name, pattern) or _start_of(name, f"*.{pattern}"))


def _no_match(flag: str, pattern: str, names: list[str]) -> SetupError:
    near = difflib.get_close_matches(pattern, names) or [name for name in names if name]
    return SetupError(f"{flag}: no layer or tensor is called {pattern!r}. Try: {abridged(near)}")
