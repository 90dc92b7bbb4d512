"""Ending a rank that has failed, although its framework's clean-up may wait for the other ranks."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import signal
import sys
from typing import NoReturn

_CLEAN_UP_SECONDS = 10


def exit_at_once(code: int = 1) -> NoReturn:
    """Exit without clean-up, which would wait for the ranks that are waiting for this one."""
    _flush()
    os._exit(code)


def has_failed() -> bool:
    """Tell an `atexit` function whether an uncaught exception is ending the program."""
    trace = getattr(sys, "last_traceback", None)
    # A prompt and pytest leave a traceback there too, and carry on.
    return trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")


def limit_clean_up_after_failure(seconds: int = _CLEAN_UP_SECONDS) -> None:
    """Have the process end at most about `seconds` after an uncaught exception."""

    @atexit.register
    def start_countdown() -> None:
        if has_failed():
            _flush()
            # Neither timer needs the GIL. The second also outlasts the interpreter itself.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            faulthandler.dump_traceback_later(seconds, file=nowhere, exit=True)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(seconds + 1)


def _flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError):  # a closed pipe, or a closed file
            stream.flush()
