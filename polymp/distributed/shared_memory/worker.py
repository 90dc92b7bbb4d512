"""Running a transport's operations in the background, in the order in which they were started."""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from polymp.interfaces.runtime import Wait

# A caller that waits at once runs the operation itself, with no change of threads.
_CALLERS_TURN_SECONDS = 0.005


class Worker:
    """A queue of operations, run by a thread or by a caller that waits for one of them first."""

    def __init__(self) -> None:
        self._pending: deque[Callable[[], None]] = deque()
        self._started = self._finished = 0
        self._failure: BaseException | None = None
        self._running, self._has_work = threading.Lock(), threading.Event()
        threading.Thread(target=self._serve, name="polymp-shared", daemon=True).start()

    def run(self, operation: Callable[..., None], *arguments: Any) -> None:
        """Run an operation in the calling thread, after all that were started before it."""
        self._queue(operation, arguments)()

    def start(self, operation: Callable[..., None], *arguments: Any) -> Wait:
        """Queue an operation for the background thread, and return a function that waits for it."""
        wait = self._queue(operation, arguments)
        self._has_work.set()
        return wait

    def _queue(self, operation: Callable[..., None], arguments: tuple[Any, ...]) -> Wait:
        self._pending.append(functools.partial(operation, *arguments))
        self._started += 1
        return functools.partial(self._wait, self._started)

    def _wait(self, number: int) -> None:
        self._run_through(number)
        if self._failure:
            raise RuntimeError(str(self._failure) or "An earlier operation was interrupted.")

    def _run_through(self, number: int) -> None:
        while self._finished < number:
            with self._running:
                if self._finished < number:
                    self._run_next()

    def _run_next(self) -> None:
        try:
            operation = self._pending.popleft()
            if self._failure is None:  # after a failure, the ranks are out of step for good
                operation()
        except BaseException as error:
            self._failure = error
            if not isinstance(error, Exception):  # Ctrl-C
                raise
        finally:
            self._finished += 1

    def _serve(self) -> None:
        while self._has_work.wait():
            self._has_work.clear()
            started = self._started
            time.sleep(_CALLERS_TURN_SECONDS)
            self._run_through(started)
