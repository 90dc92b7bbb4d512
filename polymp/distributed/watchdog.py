"""A time limit for transports whose waits cannot be interrupted, such as NCCL and OneFlow's."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from polymp.distributed import stalls
from polymp.distributed.exits import exit_at_once
from polymp.distributed.group import UNEVEN_RANKS
from polymp.interfaces.runtime import Mark

_POLL_SECONDS = 0.5


class Watchdog:
    """A thread that ends the process when an operation under `timing` outlasts the timeout."""

    def __init__(self) -> None:
        self._running: dict[object, tuple[float, str]] = {}
        self._queued: deque[tuple[float, str, Mark]] = deque()
        self._thread: threading.Thread | None = None

    def start(self, rank: int, timeout: float) -> None:
        """Start watching, unless that has begun already."""
        if self._thread is None:
            name = "polymp-watchdog"
            self._thread = threading.Thread(None, self._watch, name, [rank, timeout], daemon=True)
            self._thread.start()

    @contextlib.contextmanager
    def timing(
        self, operation: str, mark: Callable[[], Mark | None] | None = None
    ) -> Iterator[None]:
        """Time the block, and with a transport's `mark`, the work that it leaves queued too."""
        key, started = object(), time.monotonic()
        self._running[key] = started, operation
        try:
            yield
            if mark and (is_reached := mark()):
                self._queued.append((started, operation, is_reached))
        finally:
            del self._running[key]

    def _watch(self, rank: int, timeout: float) -> None:
        waited, operation = 0.0, ""
        while waited < timeout:
            time.sleep(_POLL_SECONDS)
            waited, operation = self._longest_wait()
            stalls.set_waiting(waited > _POLL_SECONDS)
        stalls.set_waiting(True)
        stalls.report_waiting()
        with contextlib.suppress(OSError, ValueError):  # closed output must not keep the rank alive
            notice = f"Rank {rank} waited {timeout:g} s in {operation}. {UNEVEN_RANKS}"
            print(f"polymp.CollectiveError: {notice}", file=sys.stderr)
        exit_at_once()

    def _longest_wait(self) -> tuple[float, str]:
        """Return the age and the name of the oldest unfinished operation, or an age of zero."""
        unfinished = list(self._running.values())
        while self._queued:
            started, operation, is_reached = self._queued[0]
            with contextlib.suppress(RuntimeError):  # a card's error reaches the main thread too
                if not is_reached():
                    unfinished.append((started, operation))
                    break
            self._queued.popleft()
        now = time.monotonic()
        started, operation = min(unfinished, default=(now, ""))
        return now - started, operation
