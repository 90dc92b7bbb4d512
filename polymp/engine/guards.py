"""What keeps a trace right: a compiled block, a replayed step, or a framework's graph.

A `Snapshot` tells when the Python behind a trace has changed. Python that itself changes something
cannot be traced at all, and nor can Python that reads a file or the clock. For what a snapshot
cannot see, such as the state of a C extension, the trace is checked again at growing intervals.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from polymp.interfaces.compiler import NotCompilable
from polymp.native.snapshot import Snapshot
from polymp.support.listing import abridged

_FIRST_AUDIT = 8


def is_audited(step: int) -> bool:
    """Whether this step is one of 8, 16, 32 and so on."""
    return step >= _FIRST_AUDIT and step.bit_count() == 1


def outside_reads(snapshot: Snapshot) -> str | None:
    """Why the code cannot be traced, if that is because of what it reads."""
    names = abridged(snapshot.ways_outside(), 3)
    return f"it uses {names}, and a trace would not notice a change there" if names else None


@contextlib.contextmanager
def forbidding_side_effects(snapshot: Snapshot) -> Iterator[None]:
    """Raise `NotCompilable` if the block changes anything in the snapshot.

    That is undone first, so that the eager call which follows is the only one that counts.
    """
    yield
    if changes := snapshot.undo_changes():
        raise NotCompilable(f"it changes {abridged([each.name for each in changes], 3)}")
