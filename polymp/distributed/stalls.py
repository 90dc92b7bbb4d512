"""Finding the rank that the others are waiting for, and where it is.

The launcher keeps an unnamed file for each rank. A rank writes its stack there when a collective
fails, and on a signal, even if it hangs in native code.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

_VARIABLE = "POLYMP_STACK_FILE"
_ASK = signal.SIGURG  # ignored by a process that does not listen
_ANSWER_SECONDS = 0.5
_EXIT_SECONDS = 3.0  # a framework may take this long to unload, after its connections have closed
_WAITING = (" in run_with_ranks", os.path.join("distributed", "group.py"))

_stack_file: int | None = None


def listen() -> None:
    """In a rank of `polymp launch`."""
    global _stack_file
    with contextlib.suppress(KeyError, OSError):
        _stack_file = os.open(os.environ[_VARIABLE], os.O_WRONLY | os.O_APPEND)
        faulthandler.register(_ASK, _stack_file, all_threads=True)


def report_waiting() -> None:
    """In a rank that is about to fail because of another, which should be seen to end first."""
    if _stack_file is not None:
        faulthandler.dump_traceback(_stack_file)
    time.sleep(_EXIT_SECONDS + 2 * _ANSWER_SECONDS)


class Stalls(contextlib.ExitStack):
    """The launcher's side."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._files = [self.enter_context(tempfile.TemporaryFile()) for _ in range(count)]  # noqa: SIM115
        self._is_reported, self._since = False, 0.0
        self.culprit: int | None = None

    def environment(self, index: int) -> dict[str, str]:
        return {_VARIABLE: f"/proc/{os.getpid()}/fd/{self._files[index].fileno()}"}

    def check(self, ranks: Sequence[subprocess.Popen[bytes]], first_rank: int) -> None:
        """Once a rank has given up waiting, name those that are not waiting themselves."""
        if self._is_reported or not any(map(self._stack, range(len(ranks)))):
            return
        self._since = self._since or time.monotonic()
        if time.monotonic() - self._since < _EXIT_SECONDS:
            return
        self._is_reported = True
        if any(rank.poll() is not None for rank in ranks):
            return
        for index, rank in enumerate(ranks):
            if not self._stack(index):
                rank.send_signal(_ASK)
        time.sleep(_ANSWER_SECONDS)
        for index, rank in enumerate(ranks):
            stack = self._stack(index)
            if rank.poll() is None and not any(mark in stack for mark in _WAITING):
                self.culprit = first_rank + index
                main_thread = stack.rpartition("(most recent call first):")[2].rstrip()
                where = f"It is here, innermost call first:{main_thread}" if stack else ""
                notice = f"polymp: rank {self.culprit} has stalled, and the others give up."
                print(notice, where or "It does not answer.", file=sys.stderr, flush=True)

    def _stack(self, index: int) -> str:
        return os.pread(self._files[index].fileno(), 2**20, 0).decode(errors="replace")
