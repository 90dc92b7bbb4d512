"""Keeping OneFlow's threads from pushing each other aside when they wake.

A thread that waits for a tensor is woken early, and spins until the worker has finished. If it has
taken the worker's core, it spins for a whole time slice.

OneFlow also starts a graph's run and only then queues it. If the graph's threads take the core and
finish a short step in between, they pop an empty queue and the process dies.
"""

import contextlib
import os


def wake_without_preempting() -> None:
    """Applies to this thread and to those that it starts. Their share of the CPU stays the same."""
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:  # any other policy is the user's choice
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
