"""A timeout for OneFlow, which waits for a peer for ever unless the process exits."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

import oneflow as flow

from polymp.distributed import stalls
from polymp.distributed.group import UNEVEN_RANKS


class Watchdog:
    """A thread that ends the process when an operation under `timing` outlasts the timeout."""

    def __init__(self) -> None:
        self._waiting: tuple[str, float] | None = None

    def start(self, timeout: float) -> None:
        threading.Thread(None, self._watch, "polymp-watchdog", [timeout], daemon=True).start()

    @contextlib.contextmanager
    def timing(self, operation: str) -> Iterator[None]:
        outer, self._waiting = self._waiting, (operation, time.monotonic())
        try:
            yield
        finally:
            self._waiting = outer

    def _watch(self, timeout: float) -> None:
        while not (waiting := self._waiting) or time.monotonic() - waiting[1] < timeout:
            time.sleep(0.5)
        stalls.report_waiting()
        print(
            f"polymp.CollectiveError: Rank {flow.env.get_rank()} waited {timeout:g} s in "
            f"{waiting[0]}. {UNEVEN_RANKS}",
            file=sys.stderr,
        )
        exit_at_once()


def exit_at_once(code: int = 1) -> NoReturn:
    """Exit without clean-up, which would wait for the ranks that are waiting for this one."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
